"""Gated activations. A plan's size is the number of elements in the result."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op


def _activation(name: str) -> Feature:
    return Feature(lambda kind: kind.form.activation == name)


OP = Op(
    function="glu",
    backends={
        "triton": "own:TritonGlu",
        "aiter": "aiter_kernels:AiterGlu",
        "aiter-triton": "aiter_kernels:AiterTritonGlu",
        "torch": "own:TorchGlu",
    },
    only_when_named=("aiter", "aiter-triton"),
    features={
        **DTYPE_FEATURES,
        **{name: _activation(name) for name in ("silu", "gelu", "gelu_tanh")},
        "two tensors": Feature(
            lambda kind: not kind.halves, "two tensors, which it would need copied into one"
        ),
        "up first": Feature(lambda kind: kind.form.up_first, "a gate in the second half"),
        "unaligned": Feature(lambda kind: kind.width % 8, "rows of {kind.width}, which is no multiple of 8"),
    },
)
