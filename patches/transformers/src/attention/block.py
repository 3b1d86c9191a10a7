# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

from transformers.modeling_flash_attention_utils import FLASH_ATTN_KERNEL_FALLBACK
from transformers.modeling_utils import AttentionInterface


# ---- appended from here ----
# On ROCm, `attn_implementation="aiter"` runs attention on the installed AITER.
if torch.version.hip is not None:
    from .integrations.aiter_flash_attention import aiter_attention_forward, aiter_attention_paged_forward, aiter_mask
    from .masking_utils import AttentionMaskInterface

    AttentionInterface.register("aiter", aiter_attention_forward)
    AttentionInterface.register("paged|aiter", aiter_attention_paged_forward)
    AttentionMaskInterface.register("aiter", aiter_mask)
    # Flash Attention 3 has no package for ROCm.
    FLASH_ATTN_KERNEL_FALLBACK["flash_attention_3"] = "aiter"
