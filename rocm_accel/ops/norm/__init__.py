"""RMSNorm, with or without a gate. A plan's size is the number of elements in the input."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

#: Up to this width, a row is taken for an attention head.
WIDEST_HEAD = 512

OP = Op(
    function="rms_norm",
    backends={
        "triton": "own:TritonNorm",
        "aiter": "aiter_kernels:AiterNorm",
        "aiter-triton": "aiter_kernels:AiterTritonNorm",
        "torch": "own:TorchNorm",
    },
    only_when_named=("aiter", "aiter-triton"),
    features={
        **DTYPE_FEATURES,
        "heads": Feature(lambda kind: kind.width <= WIDEST_HEAD),
        "no weight": Feature(lambda kind: kind.weight_dtype is None, "a norm with no weight"),
        "1 + weight": Feature(lambda kind: kind.zero_centered),
        "cast first": Feature(lambda kind: kind.round_to, "rounding before the weight, as Llama does"),
        "mixed dtypes": Feature(lambda kind: {kind.weight_dtype, kind.out_dtype} - {None, kind.dtype}),
        "unaligned": Feature(lambda kind: kind.width % 8, "rows of {kind.width}, which is no multiple of 8"),
        "too wide": Feature(lambda kind: kind.width > 2**16, "rows of {kind.width} (at most 65536)", False),
        # These came after the op's release, so what is stored for a plain norm covers them too.
        "gate": Feature(lambda kind: kind.gating, "a norm with a gate", False),
        "groups": Feature(lambda kind: kind.groups > 1, "rows in {kind.groups} groups", False),
    },
)
