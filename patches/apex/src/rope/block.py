# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

# ---- appended from here ----
# On ROCm, every call is checked before it reaches AITER, and can fall back to the native kernel.
if torch.version.hip is not None:
    from apex.transformer.functional import fused_rope_aiter

    AITER_ROPE_BACKEND = fused_rope_aiter.is_aiter_enabled()
    fused_rotary_positional_embedding = fused_rope_aiter.LazyExtension()
    FusedRoPEFunc = FusedRoPEFuncAiter = fused_rope_aiter.GuardedRoPEFunc
    FusedRoPECachedFunc = FusedRoPECachedFuncAiter = fused_rope_aiter.GuardedRoPECachedFunc
    FusedRoPETHDFunc = FusedRoPETHDFuncAiter = fused_rope_aiter.GuardedRoPETHDFunc
    FusedRoPE2DFunc = FusedRoPE2DFuncAiter = fused_rope_aiter.GuardedRoPE2DFunc
