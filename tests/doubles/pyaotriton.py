"""A strict double of ``pyaotriton``. Its tensors are raw addresses, as in the real one.

Citations are of ROCm/aotriton at 0.13b, unless they name another release.
"""

import ctypes
import enum
import importlib.machinery
from types import ModuleType, SimpleNamespace

import torch

from tests import formulas
from tests.doubles import kernel_math
from tests.doubles.kernel_math import require

# bindings/v3.cc:50-108, and lines 32-86 at 0.11.2b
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


# bindings/module.cc:64 and 85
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
    # include/aotriton/flash.h:128 and 172, and lines 84 and 126 at 0.11.2b
    versions = (3, 6) if new else (1, 3) if release >= (0, 11) else (1, 1)

    def inputs(p, version):
        # v3src/flash/attn_fwd.cc:44 sets no field, line 53 checks the version, and 83-130 read the rest.
        require(version == p.kVersion and all(hasattr(p, field) for field in p.__slots__), "a field is unset")
        # modules/flash/aot/attn_fwd.py:89. The keys' and values' strides are from ROCm/pytorch issue 3230.
        require(
            p.causal_type in (0, 3) and p.varlen_type == 0 and p.K.stride() == p.V.stride(), "no such kernel"
        )
        # modules/flash/kernel/fwd_kernel.py:346-348 takes no stride for it.
        require(
            p.L.is_contiguous() and p.L.shape == (len(p.Q) * p.Q.shape[1], p.Q.shape[2]), "L is misshapen"
        )
        queries, keys = p.Q.shape[2], p.K.shape[2]
        # include/aotriton/flash.h:85-86, and modules/flash/kernel/masked_load_store.py:43
        if p.causal_type == 0 or p.window_left == p.window_right == -2147483646:
            seen = formulas.visible(queries, keys, causal=p.causal_type == 3)
        else:
            seen = formulas.visible(queries, keys, window=(p.window_left, p.window_right), align="top_left")
        # modules/flash/kernel/fwd_kernel.py:355 clears a flag that only line 226, before the loop, sets.
        require(bool(seen.any(-1).all()), "a fully masked row corrupts other rows")
        events.append("launch")
        return [x.transpose(1, 2) for x in (p.Q, p.K, p.V)], seen

    def attn_fwd(p, version, stream, options):
        tensors, seen = inputs(p, version)
        # modules/flash/kernel/fwd_kernel.py:222
        require(p.causal_type == 0 or p.persistent_atomic_counter == 0, "tiles are skipped")
        out, lse = kernel_math.forward(*tensors, seen, p.Sm_scale)
        p.Out.copy_(out.transpose(1, 2))
        p.L.copy_(lse.flatten(0, 1))
        return module.result

    def attn_bwd(p, version, stream, options):
        # v3src/flash/attn_bwd.cc:126 at 0.11b and 0.11.1b
        if (0, 11) <= release < (0, 11, 2):
            p.window_right = p.window_left
        tensors, seen = inputs(p, version)
        # v3src/flash/attn_bwd.cc:157-158 frees both. bindings/lazy_tensor/main.cc:28 zeroes the second.
        delta, accumulator = p.D.pop(), p.DQ_ACC.pop()
        require(delta.shape == p.L.shape and accumulator.shape == p.Q.shape, "wrote past a lazy tensor")
        require(accumulator.is_contiguous() and not accumulator.any(), "the accumulator is not zeroed")
        # v3src/flash/attn_bwd.cc:140-148, and aiter_bwd.cc:175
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
        # bindings/lazy_tensor/main.cc:28-33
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
