# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

from transformers.modeling_utils import AttentionInterface


# ---- appended from here ----
# On ROCm, `attn_implementation="aiter"` runs attention on the installed AITER.
if torch.version.hip is not None:
    from .integrations.aiter_flash_attention import aiter_attention_forward, aiter_mask
    from .masking_utils import AttentionMaskInterface

    AttentionInterface.register("aiter", aiter_attention_forward)
    AttentionMaskInterface.register("aiter", aiter_mask)
