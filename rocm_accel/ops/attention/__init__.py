"""Attention. A plan's size is batch x queries x keys."""

from __future__ import annotations

from rocm_accel.ops.shared.head_sizes import HEAD_FEATURES
from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op

KERNELS = ("forward", "decode", "query gradient", "key gradient", "value gradient")
#: Each of our kernels has tiles for heads of up to each of these sizes.
TILED_HEADS = (64, 128, 256, 512)

OP = Op(
    function="attention",
    backends={
        "aiter": "aiter_hip:AiterAttention",
        "aotriton": "aotriton:AotritonAttention",
        "aiter-triton": "aiter_triton:AiterTritonAttention",
        "hub": "aiter_triton:HubAttention",
        "aotriton-v3": "aotriton_v3:AotritonV3Attention",
        "triton": "triton_backend:TritonAttention",
        "torch": "pytorch:TorchAttention",
    },
    only_when_named=("hub", "aotriton-v3"),
    tiled_kernels={"triton": tuple(f"{kernel} {head}" for head in TILED_HEADS for kernel in KERNELS)},
    plans_by_baseline=True,
    # Cutting a right-padded call gives a second launch, for the queries that stand after their keys.
    further_words=lambda kind: ("full", "causal", "single", "unequal") * kind.uncut,
    features={
        **DTYPE_FEATURES,
        **HEAD_FEATURES,
        "full": Feature(lambda kind: kind.pattern.mask == "full"),
        "causal": Feature(lambda kind: kind.pattern.mask == "causal"),
        "window": Feature(lambda kind: kind.pattern.mask == "window"),
        "band": Feature(lambda kind: kind.pattern.mask == "band", "windows that are not causal"),
        "square": Feature(lambda kind: kind.pattern.lengths == "square"),
        "single": Feature(lambda kind: kind.pattern.lengths == "single"),
        "unequal": Feature(lambda kind: kind.pattern.lengths == "unequal"),
        "grouped": Feature(lambda kind: kind.grouped),
        "packed": Feature(lambda kind: kind.pattern.packed, "packed sequences"),
        "bias": Feature(lambda kind: kind.bias, "a bias"),
        "dropout": Feature(lambda kind: kind.dropout),
        "soft cap": Feature(lambda kind: kind.softcap, "a soft cap", stored=False),
        "heads over 512": Feature(
            lambda kind: kind.widest_head > 512, "heads of {kind.widest_head} (at most 512)", stored=False
        ),
    },
)
