from typing import Any

import torch

FusedRoPEFunc: Any = ...

# ---- appended from here ----
# On ROCm, NVTE_USE_AITER_ROPE=1 selects a subclass of FusedRoPEFunc that runs AITER's kernels.
if not hasattr(FusedRoPEFunc, "has_aiter_rope"):
    FusedRoPEFunc.has_aiter_rope = staticmethod(lambda: False)
    if torch.version.hip is not None:
        from transformer_engine.pytorch.attention.aiter_rope import with_aiter_rope

        FusedRoPEFunc = with_aiter_rope(FusedRoPEFunc)
