# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

from transformer_engine.pytorch.attention.rope import FusedRoPEFunc

# ---- appended from here ----
# On ROCm, NVTE_USE_AITER_ROPE=1 selects the subclass that runs AITER's kernels.
if not hasattr(FusedRoPEFunc, "has_aiter_rope"):
    FusedRoPEFunc.has_aiter_rope = staticmethod(lambda: False)
    if torch.version.hip is not None:
        from transformer_engine.pytorch.attention import rope_aiter

        if rope_aiter.is_aiter_rope_enabled():
            FusedRoPEFunc = rope_aiter.AiterFusedRoPEFunc
