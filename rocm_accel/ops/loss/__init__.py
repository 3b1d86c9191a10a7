"""A language model's head and its cross-entropy. A plan's size is the number of logits."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

OP = Op(
    function="linear_cross_entropy",
    backends={"triton": "triton_backend:TritonLoss", "torch": "pytorch:TorchLoss"},
    features={
        **DTYPE_FEATURES,
        "bias": Feature(lambda kind: kind.has_bias),
        "soft cap": Feature(lambda kind: kind.has_softcap),
    },
)
