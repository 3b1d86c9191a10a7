"""A mixture of experts. A plan's size is the number of tokens times the experts that each goes to."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

TILED_KERNELS = ("short product", "middle product", "tall product", "weight gradient")

OP = Op(
    function="experts",
    backends={
        "triton": "triton_backend:TritonExperts",
        "aiter-triton": "aiter_triton:AiterTritonExperts",
        "torch": "base:ExpertsBackend",
    },
    only_when_named=("aiter-triton",),
    tiled_kernels={"triton": TILED_KERNELS},
    features={
        **DTYPE_FEATURES,
        "gated": Feature(lambda kind: kind.gated),
        "bias": Feature(lambda kind: kind.up_bias or kind.down_bias),
        "transposed": Feature(lambda kind: kind.transposed),
        "own activation": Feature(lambda kind: kind.activation is None),
        "a width of 1": Feature(lambda kind: 1 in (kind.width, kind.intermediate), stored=False),
    },
)
