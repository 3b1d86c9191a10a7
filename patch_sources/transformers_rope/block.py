import torch
from transformers.modeling_utils import PreTrainedModel

# ---- appended from here ----
# On ROCm, TRANSFORMERS_USE_AITER_ROPE=1 moves rotary embeddings to AITER's kernels.
if torch.version.hip is not None:
    from transformers.integrations.aiter_rope import register as _register_aiter_rope

    _register_aiter_rope(PreTrainedModel)
