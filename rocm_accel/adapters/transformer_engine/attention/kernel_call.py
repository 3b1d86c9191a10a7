"""Translating calls of ``fused_attn_fwd`` and ``fused_attn_bwd`` into ours, and our results into TE's."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformer_engine.attention.options import Heads, Masking, format_of, why_unserved
from rocm_accel.adapters.transformer_engine.locations import HOST
from rocm_accel.ops.attention import lse_only, runner
from rocm_accel.ops.attention.backends import triton_launch
from rocm_accel.ops.attention.backends.base import AttentionBackend
from rocm_accel.ops.attention.call import AttentionCall, Uncut, Window
from rocm_accel.ops.attention.launches import cut, outline
from rocm_accel.ops.attention.masking import dense_masking, uncut_schedule
from rocm_accel.ops.attention.pieces import aligned_span
from rocm_accel.ops.attention.plain_gradients import plain_outputs
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.attention.schedules import Launch, Schedule, cached, dense_schedule, sequences_schedule
from rocm_accel.ops.attention.tokens import take
from rocm_accel.ops.shared.arguments import check_index_vector
from rocm_accel.routing.op import Baseline
from rocm_accel.routing.router import Route

_BOUNDS = ("cu_seqlens_q", "cu_seqlens_kv")


def describe(arguments: Arguments) -> tuple[Heads, Masking]:
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    layout = format_of(arguments["qkv_layout"])
    heads = Heads(q.dtype, layout, q.shape[-1], v.shape[-1], q.shape[-2] != k.shape[-2])
    options = arguments["attn_mask_type"], arguments["window_size"], arguments["attn_bias_type"]
    return heads, Masking.of(*options, arguments.get("softmax_type", "vanilla"))


def why_untranslatable(arguments: Arguments, heads: Heads, masking: Masking) -> str | None:
    if reason := why_unserved(heads, masking, arguments["dropout"], arguments.get("return_max_logit", False)):
        return reason
    if arguments.get("page_table_k") is not None:
        return "no back end takes a paged KV cache"
    for name in ("o_format", "do_format", "dqkv_layout"):
        if format_of(arguments.get(name, heads.format)) != heads.format:
            return f"{name} is {arguments[name]}, but q, k and v are {heads.format}"
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    batch_axis = heads.format.find("b")
    if (
        not q.ndim == k.ndim == len(heads.format)
        or not (q.numel() and k.numel() and v.numel())
        or not q.dtype == k.dtype == v.dtype
        or not q.device == k.device == v.device
        or k.shape != (*v.shape[:-1], q.shape[-1])
        or q.shape[-2] % k.shape[-2]
        or (batch_axis >= 0 and q.shape[batch_axis] != k.shape[batch_axis])
    ):
        return "q, k and v are empty, or differ in shape, dtype or device"
    return None


class _Part(NamedTuple):
    #: The schedule serves these rows of a dense batch. None means all of them.
    rows: slice | None
    schedule: Schedule


class KernelCall:
    """This runs either pass of a call for which ``why_untranslatable`` has returned None.

    ``find_uncut`` or else ``cut`` comes first, and settles its launches.
    """

    def __init__(
        self, arguments: Arguments, heads: Heads, masking: Masking, bias: Tensor | None, offset: Tensor | None
    ) -> None:
        q, k, v = arguments["q"], arguments["k"], arguments["v"]
        self._arguments, self._masking = arguments, masking
        self.format, self._tokens, self._key_tokens = heads.format, q.shape[:-2], k.shape[:-2]
        # Before TE had the option, windows without a causal mask were aligned to the bottom right.
        self._top_left = masking.is_top_left(arguments.get("bottom_right_diagonal", True))
        self._parts: list[_Part] = []
        self._packed = heads.format == "thd"
        scale = q.shape[-1] ** -0.5 if arguments["attn_scale"] is None else arguments["attn_scale"]
        self._whole = AttentionCall(self._neutral(q), self._neutral(k), self._neutral(v), scale)
        self._bias, self._bias_scale = bias, scale if masking.bias_type == "pre_scale_bias" else None
        if bias is not None:
            batch, queries, query_heads, _ = self._whole.query.shape
            scaled = bias if self._bias_scale is None else bias * scale
            shape = (batch, query_heads, queries, self._whole.key.shape[1])
            self._whole = self._whole._replace(bias=scaled.to(q.dtype).expand(shape))
        self._sinks = None if offset is None else offset.reshape(q.shape[-2])

    def find_uncut(self, baseline: Baseline) -> Route | None:
        """Gives the route, if its back end needs one launch where the others would wait or need more."""
        whole, window = self._whole, self._masking.window
        queries, keys = whole.query.shape[-3], whole.key.shape[-3]
        uncut: Schedule | None
        if self._masking.padded:
            bounds = _bounds(self._arguments, self.format)
            uncut = uncut_schedule(
                queries, keys, window, Uncut(sequences=(len(bounds[0]) - 1) * self._packed)
            )
        else:
            uncut = dense_masking(queries, keys, 0 if self._top_left else keys - queries, window).uncut()
        if uncut is None or (route := runner.find_uncut(HOST, whole, uncut, baseline)) is None:
            return None
        self._parts = [_Part(None, uncut)]
        if self._masking.padded:
            given = tuple(x.to(whole.query.device, torch.int32).contiguous() for x in bounds)
            form: triton_launch.Form = "spaced" if self._packed else "rows"
            ranges = triton_launch.ranges_of(given, queries, keys, window, self._top_left, form)
            self._whole = whole._replace(ranges=ranges)
        return route

    def cut(self) -> list[AttentionCall]:
        """Outlines the launches that any back end takes. This waits for the lengths of padded sequences."""
        self._parts = _parts(self._arguments, self.format, self._masking, self._top_left)
        if self._parts[0].schedule.packed and not self._packed:
            self._packed = True
            query, key, value = (self._neutral(self._arguments[name]) for name in "qkv")
            self._whole = self._whole._replace(query=query, key=key, value=value)
        return [outline(self._of_rows(rows), launch) for rows, launch in self._launches()]

    def as_one_launch(self) -> AttentionCall | None:
        """Gives the launch, if it takes q, k and v as they are and needs no other tensor."""
        if self._masking.padded or self._bias is not None or self._sinks is not None:
            return None
        calls = [outline(self._whole, launch) for _, launch in self._launches()]
        is_whole = [(call.query.shape, call.key.shape) for call in calls] == [
            (self._whole.query.shape, self._whole.key.shape)
        ]
        return (
            calls[0] if is_whole and self._parts[0].schedule.is_one_launch(calls[0].query.shape[1]) else None
        )

    def forward(self, backend: AttentionBackend) -> tuple[Tensor, Tensor]:
        """Return the contiguous output, and the softmax statistics in TE's layout."""
        results = [
            lse_only.forward(backend, schedule, self._of_rows(rows), self._sinks)
            for rows, schedule in self._parts
        ]
        out, lse = (_joined(tensors) for tensors in zip(*results, strict=True))
        if self.format == "thd":
            lse = lse.T
        elif self._packed:
            lse = lse.unflatten(1, self._tokens).permute(
                1 + self.format.index("b"), 0, 1 + self.format.index("s")
            )
        return self._as_given(out, self._tokens).contiguous(), lse.contiguous().unsqueeze(-1)

    def backward(
        self, backend: AttentionBackend, out: Tensor, statistics: Tensor, grad_out: Tensor, layout: str
    ) -> list[Tensor | None]:
        """Return the gradients of q, k, v, the bias and the softmax offset."""
        out, grad_out = (
            self._neutral(x.reshape(*self._tokens, self._whole.query.shape[-2], -1)) for x in (out, grad_out)
        )
        lse = statistics.squeeze(-1)
        if self.format == "thd":
            lse = lse.T
        elif self._packed:
            lse = lse.permute(["bhs".index(axis) for axis in "h" + self.format[:2]]).flatten(1)
        results = [
            lse_only.backward(
                backend,
                schedule,
                self._of_rows(rows),
                self._sinks,
                *(_rows(x, rows) for x in (out, lse, grad_out)),
            )
            for rows, schedule in self._parts
        ]
        queries, keys, values, biases, sinks = zip(*results, strict=True)
        grad_bias = grad_offset = None
        if self._bias is not None:
            grad_bias = _joined(biases).sum_to_size(self._bias.shape).to(self._bias.dtype)
            grad_bias = grad_bias if self._bias_scale is None else grad_bias * self._bias_scale
        if self._sinks is not None:
            grad_offset = sum(sinks[1:], sinks[0]).view(1, -1, 1, 1)
        gradients = [
            self._as_given(_joined(queries), self._tokens),
            *(self._as_given(_joined(x), self._key_tokens) for x in (keys, values)),
        ]
        return [*packed_like(layout, gradients), grad_bias, grad_offset]

    def plain_outputs(self) -> list[Tensor]:
        """Return each launch's output, in a form that autograd can differentiate twice."""
        self.cut()
        calls = [cut(self._of_rows(rows), launch) for rows, launch in self._launches()]
        return plain_outputs(calls, self._sinks)

    def for_each_launch(self, grad_out: Tensor) -> list[Tensor]:
        grad_out = self._neutral(grad_out.reshape(*self._tokens, self._whole.query.shape[-2], -1))
        return [take(_rows(grad_out, rows), launch.queries) for rows, launch in self._launches()]

    def _launches(self) -> list[tuple[slice | None, Launch]]:
        return [(rows, launch) for rows, schedule in self._parts for launch in schedule.launches]

    def _neutral(self, tensor: Tensor) -> Tensor:
        if self._packed:
            return tensor.flatten(0, -3)
        return tensor.transpose(0, 1) if self.format == "sbhd" else tensor

    def _as_given(self, tensor: Tensor, tokens: torch.Size) -> Tensor:
        return tensor.unflatten(0, tokens) if self._packed else self._neutral(tensor)

    def _of_rows(self, rows: slice | None) -> AttentionCall:
        if rows is None:
            return self._whole
        return AttentionCall._make(x[rows] if isinstance(x, Tensor) else x for x in self._whole)


def _rows(tensor: Tensor, rows: slice | None) -> Tensor:
    return tensor if rows is None else tensor[rows]


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def packed_like(layout: str, gradients: list[Tensor]) -> list[Tensor]:
    """Make the gradients of a packed input views of one buffer, from which TE recovers its gradient."""
    last = layout.rpartition("_")[2]
    count = 3 if "3" in last else 2 if "2" in last else 0
    apart = [gradient.contiguous() for gradient in gradients[: 3 - count]]
    if not count:
        return apart
    axis = last.index(str(count))
    return [*apart, *torch.stack(gradients[3 - count :], axis).unbind(axis)]


def _parts(arguments: Arguments, layout: str, masking: Masking, top_left: bool) -> list[_Part]:
    q, k, window = arguments["q"], arguments["k"], masking.window
    if not masking.padded:
        axis = layout.index("s")
        return [_Part(None, _dense(q.shape[axis], k.shape[axis], window, top_left))]
    # Every call reads them again, since a collective refills a tensor without changing its version.
    given = _bounds(arguments, layout)
    values: Any = Readback(*(x.to(given[0].device) for x in given)).values()
    queries, keys = (
        _tokens(name, values[n].tolist(), values[n + 2].tolist(), layout, x.shape[:-2])
        for n, (name, x) in enumerate(zip(_BOUNDS, (q, k), strict=True))
    )
    if layout != "thd":
        lengths = [(len(a), len(b)) for a, b in zip(queries, keys, strict=True)]
        if len(set(lengths)) == 1:
            return [_Part(None, _dense(*lengths[0], window, top_left))]
        if masking.bias_type != "no_bias":
            # Packed calls take no bias.
            return [_Part(slice(n, n + 1), _dense(*row, window, top_left)) for n, row in enumerate(lengths)]
    return [_Part(None, cached(sequences_schedule, q.device, queries, keys, window, top_left))]


def _bounds(arguments: Arguments, layout: str) -> list[Tensor]:
    """Gives the bounds for the lengths of the queries and of the keys, and then those for their starts."""
    is_thd, names = layout == "thd", list(_BOUNDS)
    names += [
        f"{name}_padded" if is_thd and arguments[f"{name}_padded"] is not None else name for name in _BOUNDS
    ]
    for name in names:
        check_index_vector(name, arguments[name], 2)
    count = len(arguments[names[0]]) - 1 if is_thd else arguments["q"].shape[layout.index("b")]
    for name in names:
        if len(arguments[name]) - 1 != count:
            raise ValueError(f"{name} bounds {len(arguments[name]) - 1} sequences, but there are {count}")
    bounds = [arguments[name] for name in names]
    if all(x.is_cpu for x in bounds):
        # Our kernel can answer wrong lengths only with NaN, and here they cost no wait to check.
        for n, name in enumerate("qk"):
            _tokens(
                _BOUNDS[n], bounds[n].tolist(), bounds[n + 2].tolist(), layout, arguments[name].shape[:-2]
            )
    return bounds


def _dense(queries: int, keys: int, window: Window, top_left: bool) -> Schedule:
    return dense_schedule(aligned_span(range(queries), range(keys), top_left), window)


def _tokens(
    name: str, bounds: list[int], starts: list[int], layout: str, shape: torch.Size
) -> tuple[range, ...]:
    """Return each sequence's real tokens, as indices into the tensor's flattened leading axes."""
    lengths = [stop - start for start, stop in pairwise(bounds)]
    if layout == "thd":
        first, step = starts[:-1], 1
        room = [min(stop, shape[0]) - start for start, stop in pairwise(starts)]
    else:
        batch, length = shape[layout.index("b")], shape[layout.index("s")]
        first = [row * length if layout == "bshd" else row for row in range(batch)]
        step, room = 1 if layout == "bshd" else batch, [length] * batch
    for number, (start, size, most) in enumerate(zip(first, lengths, room, strict=True)):
        if start < 0 or size < 0 or size > max(most, 0):
            raise ValueError(
                f"{name} gives sequence {number} a length of {size}, where there is room for {most}"
            )
    return tuple(range(start, start + size * step, step) for start, size in zip(first, lengths, strict=True))
