"""Whether stock's results and ours agree, and the rows of the table that show it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rocm_accel.cli.demo.runs import Cost, Generation, Training
from rocm_accel.measuring import session

_LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
#: Two scores nearly tie if their gap is at most this share of the best score's lead over the median.
_NEAR_TIE = 0.05

Row = tuple[str, str, str, str]


class Verdict(NamedTuple):
    agree: bool
    rows: list[Row]


def on_training(stock: Training, ours: Training, dtype: torch.dtype) -> Verdict:
    def loss(label: str, step: int, remark: str = "") -> Row:
        return label, f"{stock.losses[step]:.5f}", f"{ours.losses[step]:.5f}", remark

    gap = float((ours.losses - stock.losses).abs().max())
    rows = [
        loss("first loss", 0),
        loss("last loss", -1, f"at most {gap:.1e} apart at any step"),
        *_costs(stock.cost, ours.cost),
        _sized("kept for the backward", stock.activations, ours.activations),
    ]
    return Verdict(gap <= _LOSS_TOLERANCE[dtype], rows)


def on_generation(stock: Generation, ours: Generation, dtype: torch.dtype) -> Verdict:
    same, total = int((ours.tokens == stock.tokens).sum()), stock.tokens.numel()
    # In bf16 a near tie may pick another token, after which the two rows have nothing to compare.
    is_excused = same < total and dtype is torch.bfloat16 and _part_at_near_ties(stock, ours)
    remark = f"{same} of {total} the same" + (", having parted at a near tie" if is_excused else "")
    rows = [("new tokens", str(total), str(total), remark), *_costs(stock.cost, ours.cost)]
    return Verdict(same == total or is_excused, rows)


def _part_at_near_ties(stock: Generation, ours: Generation) -> bool:
    differs = ours.tokens != stock.tokens
    is_first = differs & (differs.cumsum(1) == 1)
    scores = stock.scores[is_first]
    best, chosen = scores.amax(1), scores.gather(1, ours.tokens[is_first][:, None])[:, 0]
    return bool((best - chosen <= _NEAR_TIE * (best - scores.median(1).values)).all())


def _costs(stock: Cost, ours: Cost) -> list[Row]:
    before, after = map(session.format_seconds, (stock.seconds, ours.seconds))
    time = "time", before, after, f"{stock.seconds / ours.seconds:.2f} x the speed"
    peak = _sized("peak GPU memory", stock.peak_memory, ours.peak_memory)
    return [time] if stock.peak_memory is None else [time, peak]


def _sized(label: str, before: int | None, after: int | None) -> Row:
    share = f"{after / before:.0%} of the memory" if before and after else ""
    return label, session.format_memory(before), session.format_memory(after), share
