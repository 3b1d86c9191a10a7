"""An op that squares its input, with just what docs/extending.md asks for."""

from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

OP = Op(
    function="square",
    backends={"narrow": "multiply:Narrow", "torch": "multiply:Multiply"},
    features={**DTYPE_FEATURES, "wide": Feature(lambda kind: kind.width > 8, "rows of {kind.width}")},
)
