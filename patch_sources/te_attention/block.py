from typing import Any

import torch

UnfusedDotProductAttention: Any = ...

# ---- appended from here ----
# On ROCm, NVTE_USE_TORCH_AOTRITON=1 selects a subclass that tries torch's AOTriton ops first.
if torch.version.hip is not None:
    from transformer_engine.pytorch.attention.dot_product_attention.aotriton import with_aotriton

    UnfusedDotProductAttention = with_aotriton(UnfusedDotProductAttention)
