"""A low-rank adapter beside a linear layer. A plan's size is the number of elements in the input."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

OP = Op(
    function="lora_linear",
    backends={"triton": "triton_backend:TritonLora", "torch": "pytorch:TorchLora"},
    features={
        **DTYPE_FEATURES,
        "dropout": Feature(lambda kind: kind.has_dropout),
        "fp32 products": Feature(lambda kind: str(kind.precision) == "torch.float32"),
        "fp32 throughout": Feature(
            lambda kind: str(kind.precision) == "torch.float32" == str(kind.dtype),
            "fp32 products of an fp32 input, which need no cast",
        ),
    },
)
