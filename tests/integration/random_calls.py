"""Seeded calls of the public ops, each with the same in textbook form."""

import random
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch

import rocm_accel
from tests import formulas


class Call(NamedTuple):
    ours: Callable
    formula: Callable
    inputs: list
    description: str


class Draw(random.Random):
    def __init__(self, seed, device, dtypes):
        super().__init__(seed)
        self.device, self.dtype = device, self.choice(dtypes)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def chance(self, probability):
        return self.random() < probability

    def tensor(self, *shape, dtype=None):
        """Any order of axes, with gaps and misalignment. The gaps hold NaN, so a stray read shows."""
        order, step, margin = list(range(len(shape))), 1, 0
        if self.chance(0.6):
            order = self.sample(order, len(order)) if self.chance(0.4) else [*order[-2::-1], order[-1]]
            step, margin = self.choice([(1, 0), (1, 1), (1, 8), (2, 0)])
        *outer, inner = (shape[axis] for axis in order)
        size = (*outer, inner * step + margin)
        buffer = torch.full(size, torch.nan, dtype=dtype or self.dtype, device=self.device)
        view = buffer[..., margin::step].permute([order.index(axis) for axis in range(len(shape))])
        view.copy_(torch.randn(shape, generator=self.generator))
        return view[:1].expand(shape) if self.chance(0.1) else view

    def indices(self, values):
        dtype, step = self.choice([torch.int32, torch.int64]), self.choice([1, 2])
        return torch.tensor(values, dtype=dtype, device=self.device).repeat_interleave(step)[::step]


def rope(draw):
    layout, head_dim = draw.choice(["bshd", "sbhd", "bhsd", "thd"]), draw.choice([2, 6, 8, 16, 16, 32, 40])
    width = draw.choice([head_dim, head_dim, max(head_dim // 4 * 2, 2), 2 * draw.randint(1, head_dim // 2)])
    cp_size = 2 if draw.chance(0.15) else 1
    options = {"layout": layout, "rotary_dim": width, "interleaved": draw.chance(0.4)}
    options |= {"cp_size": cp_size, "cp_rank": draw.randrange(cp_size)}

    packed = layout == "thd" and draw.chance(0.7)
    lengths = [draw.randint(1, 5) * cp_size] * (1 if layout == "thd" else draw.randint(1, 3))
    if packed:
        lengths += [draw.randint(0, 5) * cp_size for _ in range(draw.randint(0, 3))]
        draw.shuffle(lengths)
        options["cu_seqlens"] = draw.indices([0, *accumulate(n * cp_size for n in lengths)])
    if draw.chance(0.15):
        starts = [draw.randint(0, 4) for _ in lengths]
        options["offsets"] = draw.indices(starts)
    else:
        options["offsets"] = draw.choice([0, 0, 3])
        starts = [options["offsets"]] * len(lengths)
    positions = [
        formulas.local_positions(length, cp_size, options["cp_rank"]) + start
        for length, start in zip(lengths, starts, strict=True)
    ]
    positions = (torch.cat(positions)[None] if layout == "thd" else torch.stack(positions)).to(draw.device)

    rows = draw.choice([(), (1,), (len(positions),)])
    shape = (
        *rows,
        max(lengths) * cp_size + max(starts) + draw.choice([0, 3]),
        draw.choice([width, width // 2]),
    )
    dtype = draw.choice([draw.dtype, torch.float32])
    tables = {name: draw.tensor(*shape, dtype=dtype) for name in draw.choice([["angles"], ["cos", "sin"]])}

    def in_layout(x):
        return x[0] if layout == "thd" else x.permute(["bshd".index(axis) for axis in layout])

    def formula(*tensors):
        by_token = [
            in_layout(
                table.double()
                .expand(len(positions), -1, -1)
                .take_along_dim(positions[..., None], 1)[:, :, None]
            )
            for table in tables.values()
        ]
        cos, sin = by_token if "cos" in tables else (by_token[0].cos(), by_token[0].sin())
        return [formulas.rotate(x, cos, sin, options["interleaved"], width) for x in tensors]

    heads = [draw.randint(1, 5) for _ in range(draw.randint(1, 2))]
    inputs = [draw.tensor(*in_layout(torch.empty(*positions.shape, n, head_dim)).shape) for n in heads]
    return Call(
        lambda *tensors: rocm_accel.rope(*tensors, **tables, **options),
        formula,
        inputs,
        _describe([*inputs, *tables.values()], {**options, "tables": list(tables)}),
    )


def attention(draw):
    key_heads, head_dim = draw.randint(1, 2), draw.choice([1, 8, 16, 20, 32])
    heads, value_dim = key_heads * draw.choice([1, 1, 2, 3, 8]), draw.choice([head_dim, head_dim, 8, 24])
    bound = [None, 0, 1, 3, 2**63 - 1]
    options = {
        "causal": draw.chance(0.6),
        "window": (draw.choice(bound), draw.choice(bound)) if draw.chance(0.4) else None,
        "align": draw.choice(["bottom_right", "top_left"]),
        "scale": draw.choice([None, 0.3])
        if draw.chance(0.9)
        else draw.choice([0.0, -0.2, 1e-50, 1e-40, 1e-20]),
    }
    packed, count = draw.chance(0.4), draw.randint(1, 3)

    def lengths():
        return [draw.choice([1, 1, 2, 5, 9, 17, *[0] * packed]) for _ in range(count if packed else 1)]

    query_lengths = lengths()
    key_lengths = query_lengths if draw.chance(0.5) else lengths()
    bounds = [[0, *accumulate(side)] for side in (query_lengths, key_lengths)]
    queries, keys = ((side[-1],) if packed else (count, side[-1]) for side in bounds)
    inputs = [
        draw.tensor(*queries, heads, head_dim),
        draw.tensor(*keys, key_heads, head_dim),
        draw.tensor(*keys, key_heads, value_dim),
    ]
    extras = {"sinks": draw.tensor(heads)} if draw.chance(0.3) else {}
    if not packed and draw.chance(0.25):
        extras["bias"] = draw.tensor(*(draw.choice([1, n, n]) for n in (count, heads, queries[-1], keys[-1])))
    for extra in extras.values():
        # Minus infinity switches a sink off, and hides a key. Some queries are then left with none.
        if draw.chance(0.4) and 0 not in extra.stride():
            extra.masked_fill_(
                torch.rand(extra.shape, generator=draw.generator).to(extra.device) < 0.6, -torch.inf
            )
    packing = (
        dict(zip(["cu_seqlens_q", "cu_seqlens_k"], map(draw.indices, bounds), strict=True)) if packed else {}
    )

    def ours(q, k, v, *rest):
        return rocm_accel.attention(q, k, v, **dict(zip(extras, rest, strict=True)), **packing, **options)

    def formula(q, k, v, *rest):
        given = {**dict(zip(extras, rest, strict=True)), **options}
        return (
            formulas.attend_packed(q, k, v, *bounds, **given) if packed else formulas.attend(q, k, v, **given)
        )

    inputs += extras.values()
    return Call(ours, formula, inputs, _describe(inputs, {**options, **packing, "extras": list(extras)}))


def _describe(tensors, options):
    return "\n".join([*(f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}" for x in tensors), str(options)])
