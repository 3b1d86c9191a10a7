# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

# ---- appended from here ----
# On ROCm, NVTE_USE_TORCH_AOTRITON=1 selects the subclass that tries PyTorch's AOTriton first.
if torch.version.hip is not None:
    from transformer_engine.pytorch.attention.dot_product_attention import torch_aotriton

    if torch_aotriton.is_aotriton_enabled():
        UnfusedDotProductAttention = torch_aotriton.AOTritonDotProductAttention
