"""Transformer Engine's real Python package on a CPU, over a stand-in for its compiled extension.

The extension's positional arguments change with every few releases. So a stand-in kernel reads them by
name from the frame of the TE function that called it.
"""

import contextlib
import enum
import functools
import importlib
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import wrapt

from tests.adapters.transformer_engine import formulas

EXTENSION = "transformer_engine_torch"
_ENUMS = (
    *("DType", "FP8FwdTensors", "FP8BwdTensors", "NVTE_Fused_Attn_Backend", "NVTEScalingMode"),
    *("NVTE_QKV_Layout", "NVTE_QKV_Format", "NVTE_Bias_Type", "NVTE_Mask_Type", "NVTE_Softmax_Type"),
)


def arguments_of(function):
    frame = sys._getframe()
    while frame.f_code.co_name != function:
        frame = frame.f_back
    return dict(frame.f_locals)


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return name


@functools.cache
def prepare():
    """After this, ``import transformer_engine`` works. The changes to torch last for the process."""
    root = Path(importlib.util.find_spec("transformer_engine").origin).parent
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_MASKED_SOFTMAX_FUSION="0", NVTE_TORCH_COMPILE="0")
    sys.modules[EXTENSION] = _extension(root / "pytorch")
    sys.modules["transformer_engine.jax"] = None

    @wrapt.when_imported("transformer_engine.common")
    def skip_libraries(common):
        common.load_framework_extension = lambda framework: None


@contextlib.contextmanager
def cpu_as_gpu():
    """TE's layers insist on CUDA."""
    properties = types.SimpleNamespace(major=9, minor=0)
    stream = mock.Mock()
    replacements = {
        "current_device": lambda: "cpu",
        "get_device_properties": lambda device=None: properties,
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda device=None: stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "Event": mock.Mock,
        "nvtx": mock.MagicMock(),
    }
    base = sys.modules["transformer_engine.pytorch.module.base"].TransformerEngineBaseModule
    build = base.__init__

    def build_without_gpu(*args, **kwargs):
        with mock.patch.object(torch.cuda, "is_available", return_value=True):
            build(*args, **kwargs)

    def choose_no_gpu(guard, device):
        guard.idx = -1

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        # The class stays, since the double of AITER watches it.
        stack.enter_context(mock.patch.object(torch.cuda.device, "__init__", choose_no_gpu))
        stack.enter_context(mock.patch.object(base, "__init__", build_without_gpu))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", property(lambda self: True)))
        stack.enter_context(_CudaIsCpu())
        yield


class _CudaIsCpu(torch.overrides.TorchFunctionMode):
    # It passes for one of torch's own, since a user's mode would send every call to the host.
    __module__ = "torch.overrides"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {
            name: "cpu" if name == "device" and value == "cuda" else value
            for name, value in (kwargs or {}).items()
        }
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def _extension(package):
    source = "\n".join(file.read_text() for file in package.rglob("*.py"))
    module = types.ModuleType(EXTENSION)
    for name in _ENUMS:
        members = sorted(set(re.findall(rf"\b{name}\.(k[A-Z]\w+|[A-Z]\w+)", source)))
        setattr(module, name, enum.IntEnum(name, members))
    kernels = module.NVTE_Fused_Attn_Backend

    def get_fused_attn_backend(*args):
        return (
            (kernels.NVTE_F16_arbitrary_seqlen, "") if len(args) == 1 else kernels.NVTE_F16_arbitrary_seqlen
        )

    def anything(name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(module, name, _Anything(name, (), {}))
        return getattr(module, name)

    vars(module).update(
        __all__=["get_cudnn_version"],
        __getattr__=anything,
        get_cudnn_version=lambda: 91900,
        get_fused_attn_backend=get_fused_attn_backend,
        fused_attn_fwd=_attention_forward,
        fused_attn_bwd=_attention_backward,
        fused_rope_forward=_rope_forward,
        fused_rope_backward=_rope_backward,
    )
    return module


def _rope_forward(*_):
    given = arguments_of("forward")
    names = ("tensor_format", "interleaved", "start_positions", "cu_seqlens", "cp_size", "cp_rank")
    options = {name: given[name] for name in names if name in given}
    return formulas.rope(given["t"].float(), given["freqs"], **options).to(given["t"].dtype)


def _rope_backward(*_):
    """All that the stand-in's own kernel knows: whole sequences."""
    given = arguments_of("backward")
    grad, ctx = given["grad_output"], given["ctx"]
    with torch.enable_grad():
        t = torch.zeros(grad.shape, requires_grad=True)
        interleaved, bounds = getattr(ctx, "interleaved", False), given["cu_seqlens"]
        out = formulas.rope(t, given["freqs"], ctx.tensor_format, interleaved, cu_seqlens=bounds)
    return torch.autograd.grad(out, t, grad.float())[0].to(grad.dtype)


def _dense_attention(given, q, k, v):
    """All that the stand-in's own kernel knows: dense calls with no bias or sinks."""
    options = {
        "qkv_format": re.sub("[23]", "", given["qkv_layout"].partition("_")[0]),
        "attn_mask_type": given["attn_mask_type"],
        "window_size": given["window_size"],
    }
    return formulas.attention(q, k, v, scale=given["attn_scale"], statistics=True, **options)


def _attention_forward(*_):
    given = arguments_of("fused_attn_fwd")
    out, lse = _dense_attention(given, *(given[name].float() for name in "qkv"))
    return [out.to(given["q"].dtype).contiguous(), lse[..., None], torch.zeros(2, dtype=torch.int64)]


def _attention_backward(*_):
    given = arguments_of("fused_attn_bwd")
    with torch.enable_grad():
        leaves = [given[name].detach().float().requires_grad_() for name in "qkv"]
        gradients = torch.autograd.grad(_dense_attention(given, *leaves)[0], leaves, given["d_o"].float())
    return [*(gradient.to(given["q"].dtype) for gradient in gradients), None, None]
