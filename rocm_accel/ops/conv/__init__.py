"""The causal depthwise convolution of hybrid models. A plan's size is the number of elements in the input."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

#: Our kernels keep this many taps in registers.
MOST_TAPS = 4

OP = Op(
    function="causal_conv",
    backends={"triton": "own:TritonConv", "torch": "own:TorchConv"},
    features={
        **DTYPE_FEATURES,
        "silu": Feature(lambda kind: kind.form.activation),
        "dilation": Feature(lambda kind: kind.form.dilation > 1),
        "documents": Feature(lambda kind: kind.has_documents),
        "state": Feature(lambda kind: kind.state_length),
        "many taps": Feature(
            lambda kind: kind.taps > MOST_TAPS, f"a filter of {{kind.taps}} taps (at most {MOST_TAPS})"
        ),
    },
)
