"""Whether the user has asked for torch's own kernels, and has a checkpoint's two passes agree on that."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend

from rocm_accel.running.interception import active_modes
from rocm_accel.running.recomputation import as_in_forward
from rocm_accel.system import torch_internals

_priorities = torch_internals.find("sdpa_priorities") or (lambda: [None])


@as_in_forward
def why_torch_s_own() -> str | None:
    # cuDNN's switch says nothing, since Transformer Engine turns it off when it is imported.
    cuda = torch.backends.cuda
    are_all_on = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    if not are_all_on or _priorities()[0] == SDPBackend.MATH.value:
        return "SDPA's kernel has been chosen, as with sdpa_kernel"
    if any(type(mode).__module__ == "torch.utils.flop_counter" for mode in active_modes()):
        return "FlopCounterMode is active, and would not see our kernels"
    return None
