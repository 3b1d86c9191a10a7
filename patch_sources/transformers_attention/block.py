import torch
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

# ---- appended from here ----
# On ROCm, `aiter` is one more attention implementation, and it serves `flash_attention_3`.
if torch.version.hip is not None:
    from transformers.integrations.aiter_attention import register as _register_aiter_attention

    _register_aiter_attention(AttentionInterface, PreTrainedModel)
