"""A small RoPE call of a given kind, in both directions."""

from __future__ import annotations

import torch
from torch import Tensor

from rocm_accel.ops.rope.call import RopeCall, RopeKind, shape_in_layout
from rocm_accel.ops.rope.reference import reference_rope
from rocm_accel.routing.backend import RopeBackend
from rocm_accel.routing.tolerance import expect_close, for_rope

_SEQUENCE_LENGTHS = (2, 4)
_OFFSETS = (3, 1)


def run(backend: RopeBackend, kind: RopeKind, generator: torch.Generator) -> None:
    form, length = kind.form, sum(_SEQUENCE_LENGTHS)
    batch = 1 if form.layout == "thd" else len(_OFFSETS)

    def random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    shapes = [shape_in_layout(form.layout, batch, length, heads, kind.head_dim) for heads in kind.heads]
    rows = (batch,) if kind.per_row else ()
    table = (*rows, length * form.cp_size + max(_OFFSETS), form.width // 2 if form.per_pair else form.width)
    call = RopeCall(
        tuple(random(shape, kind.dtype) for shape in shapes),
        random(table, kind.table_dtype),
        None if kind.angles else random(table, kind.table_dtype),
        form,
        kind.out_dtype,
        cu_seqlens=integers(0, _SEQUENCE_LENGTHS[0], length) * form.cp_size if kind.packed else None,
        offsets=integers(*_OFFSETS[: None if kind.packed else batch]) if kind.offsets else None,
    )
    grad_outs = tuple(random(shape, kind.out_dtype) for shape in shapes)

    leaves = tuple(x.detach().double().requires_grad_() for x in call.tensors)
    outs = reference_rope(call._replace(tensors=leaves))
    grads = torch.autograd.grad(outs, leaves, [grad.double() for grad in grad_outs])

    backward = call._replace(tensors=grad_outs, form=form.transpose(), out_dtype=kind.dtype)
    tolerance = for_rope(kind.dtype, kind.out_dtype, kind.table_dtype)
    for what, trial, expected in (("the output", call, outs), ("the gradient", backward, grads)):
        for actual, wanted in zip(backend.rotate(_moved(trial, kind.device)), expected, strict=True):
            expect_close(what, actual, wanted.detach(), tolerance)


def _moved(call: RopeCall, device: torch.device) -> RopeCall:
    fields = {name: value.to(device) for name, value in call._asdict().items() if isinstance(value, Tensor)}
    return RopeCall(**{**call._asdict(), **fields, "tensors": tuple(x.to(device) for x in call.tensors)})
