"""A strict double of ``pyaotriton``. Its tensors are raw addresses, as in the real one."""

import ctypes
import enum
import importlib.machinery
from types import ModuleType, SimpleNamespace

import torch

from tests import formulas
from tests.doubles import kernel_math
from tests.doubles.kernel_math import require

_SHARED = (
    "Q K V B Sm_scale L Out cu_seqlens_q cu_seqlens_k Max_seqlen_q Max_seqlen_k dropout_p philox_seed_ptr "
    "philox_offset1 philox_offset2 causal_type varlen_type window_left window_right"
)
_FORWARD = "philox_seed_output philox_offset_output encoded_softmax persistent_atomic_counter"
_BACKWARD = "DO DK DV DQ DB D DQ_ACC"
_DTYPES = {
    "kFloat16": "float16",
    "kBFloat16": "bfloat16",
    "kFloat32": "float32",
    "kInt32": "int32",
    "kInt64": "int64",
}
Error = enum.Enum("Error", "hipSuccess hipErrorInvalidSymbol hipErrorNoBinaryForGpu")


def _view(address, *rest):
    *geometry, dtype = rest
    sizes, strides = geometry or ((), ())
    if not address:
        return None
    require(not strides or strides[-1] == 1, "the last stride is never read")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, strides)


def _struct(fields, version=None):
    """Reading a field that was never set raises, as uninitialised memory would misbehave."""
    return type("Struct", (), {"__slots__": fields.split(), **({"kVersion": version} if version else {})})


def make(release, events, extra_field=""):
    module = ModuleType("pyaotriton")
    module.__spec__ = importlib.machinery.ModuleSpec("pyaotriton", None, origin=__file__)
    module.result, new = Error.hipSuccess, release >= (0, 12)
    shared = f"{_SHARED} {extra_field} {'seq_strides_q seq_strides_k' * new}"
    versions = (3, 6) if new else (1, 3) if release >= (0, 11) else (1, 1)

    def inputs(p, version):
        require(version == p.kVersion and all(hasattr(p, field) for field in p.__slots__), "a field is unset")
        require(
            p.causal_type in (0, 3) and p.varlen_type == 0 and p.K.stride() == p.V.stride(), "no such kernel"
        )
        require(
            p.L.is_contiguous() and p.L.shape == (len(p.Q) * p.Q.shape[1], p.Q.shape[2]), "L is misshapen"
        )
        queries, keys = p.Q.shape[2], p.K.shape[2]
        if p.causal_type == 0 or p.window_left == p.window_right == -2147483646:
            seen = formulas.visible(queries, keys, causal=p.causal_type == 3)
        else:
            seen = formulas.visible(queries, keys, window=(p.window_left, p.window_right), align="top_left")
        require(bool(seen.any(-1).all()), "a fully masked row corrupts other rows")
        events.append("launch")
        return [x.transpose(1, 2) for x in (p.Q, p.K, p.V)], seen

    def attn_fwd(p, version, stream, options):
        tensors, seen = inputs(p, version)
        require(p.causal_type == 0 or p.persistent_atomic_counter == 0, "tiles are skipped")
        out, lse = kernel_math.forward(*tensors, seen, p.Sm_scale)
        p.Out.copy_(out.transpose(1, 2))
        p.L.copy_(lse.flatten(0, 1))
        return module.result

    def attn_bwd(p, version, stream, options):
        if (0, 11) <= release < (0, 11, 2):
            p.window_right = p.window_left
        tensors, seen = inputs(p, version)
        delta, accumulator = p.D.pop(), p.DQ_ACC.pop()
        require(delta.shape == p.L.shape and accumulator.shape == p.Q.shape, "wrote past a lazy tensor")
        require(accumulator.is_contiguous() and not accumulator.any(), "the accumulator is not zeroed")
        ordered = getattr(options, "deterministic", False) or options.force_backend_index == 0
        require(ordered or not torch.are_deterministic_algorithms_enabled(), "atomic adds")
        grad, out, lse = p.DO.transpose(1, 2), p.Out.transpose(1, 2), p.L.view(p.Q.shape[:3])
        gradients = kernel_math.backward(*tensors, grad, out, lse, seen, p.Sm_scale)
        for target, gradient in zip((p.DQ, p.DK, p.DV), gradients, strict=False):
            target.copy_(gradient.transpose(1, 2))
        return module.result

    def lazy(name, make_tensor):
        # A list that the launch pops, because a lazy tensor is good for one use.
        return lambda view, *device: events.append(name) or [make_tensor(view)]

    if release >= (0, 11):
        makers = dict.fromkeys(("delta", "dq_acc"), lambda like: torch.zeros(like.shape))
        makers |= dict.fromkeys(("eager_delta", "eager_null_dq_acc") * new, lambda view: view)
        module.lazy_tensor = SimpleNamespace(**{name: lazy(name, maker) for name, maker in makers.items()})
    module.T0 = module.T1 = module.T2 = module.T4 = _view
    module.DType = SimpleNamespace(**{name: getattr(torch, dtype) for name, dtype in _DTYPES.items()})
    module.Stream, module.get_name_suffix = object, lambda: "_own"
    flash = SimpleNamespace(
        attn_fwd=attn_fwd,
        attn_bwd=attn_bwd,
        attn_fwd_params=_struct(f"{shared} {_FORWARD}", versions[0]),
        attn_bwd_params=_struct(f"{shared} {_BACKWARD}", versions[1]),
        attn_options=_struct(f"force_backend_index {'deterministic' * new}"),
    )
    module.v3 = SimpleNamespace(flash=flash)
    return module
