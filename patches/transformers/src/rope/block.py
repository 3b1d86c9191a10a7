# mypy: disable-error-code="import-not-found, import-untyped", allow-subclassing-any
import torch

from transformers.integrations.hub_kernels import use_kernel_forward_from_hub
from transformers.utils import is_torch_available


# ---- appended from here ----
# On ROCm, TRANSFORMERS_USE_AITER_ROPE=1 runs the functions marked "rotary_pos_emb" on the installed AITER.
if is_torch_available() and torch.version.hip is not None:
    from .aiter_rotary import with_aiter_rope

    use_kernel_forward_from_hub = with_aiter_rope(use_kernel_forward_from_hub)
