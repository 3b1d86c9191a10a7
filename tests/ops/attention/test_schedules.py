"""Plans against the masks that they stand for, exhaustively at small sizes."""

from itertools import product

import pytest
import torch

from rocm_accel.ops.attention.call import FULL, Window
from rocm_accel.ops.attention.pieces import Span
from rocm_accel.ops.attention.schedules import dense_schedule, padded_schedule, sequences_schedule
from tests import formulas

CPU = torch.device("cpu")
WINDOWS = [Window(left, right) for left, right in product((None, 0, 1, 3), repeat=2)]


def wanted(queries, keys, position, window):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - position
    left, right = (99 if bound is None else bound for bound in window)
    return (distance >= -left) & (distance <= right)


def mask_of(plan, queries, keys):
    """Also asserts all that a back end may assume of a launch."""
    mask, served = torch.zeros(queries, keys, dtype=torch.bool), []
    for launch in plan.launches:
        rows, columns = (torch.tensor(list(tokens)) for tokens in (launch.queries, launch.keys))
        parts = launch.segments.ranges() if launch.segments else [(range(len(rows)), range(len(columns)))]
        for part_rows, part_columns in parts:
            seen = formulas.visible(len(part_rows), len(part_columns), window=launch.window)
            assert seen.numel() > 0
            assert seen.any(0).all()
            assert seen.any(1).all()
            assert launch.window == FULL or len(part_rows) <= len(part_columns)
            assert all(bound is None or bound >= 0 for bound in launch.window)
            mask[rows[part_rows][:, None], columns[part_columns]] = seen
        served += rows.tolist()
    assert len(served) == len(set(served))
    return mask


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_every_alignment(window):
    for queries, keys, position in product((1, 2, 5, 8), (1, 2, 5), range(-9, 9)):
        plan = dense_schedule(Span(range(queries), range(keys), position), window)
        assert torch.equal(mask_of(plan, queries, keys), wanted(queries, keys, position, window))


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_every_padding(window):
    for row, (queries, position) in product(product((False, True), repeat=6), ((6, 0), (2, 4), (3, 1))):
        keep = torch.tensor([[False, True, True, True, True, False], row])
        plan = padded_schedule(keep.numpy(), queries, position, window, CPU)
        has_holes = "01" in "".join(str(int(kept)) for kept in row).strip("0")
        if has_holes:
            assert plan is None
            continue
        rows = wanted(queries, 6, position, window) & keep[:, None]
        expected = torch.block_diag(*rows) if plan.packed else rows[0]
        assert torch.equal(mask_of(plan, *expected.shape), expected)
        assert plan.packed or torch.equal(*rows)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_documents_take_one_launch_and_no_copy(window):
    documents = [range(1), range(1, 7), range(7, 9), range(9, 14)]
    plan = sequences_schedule(documents, documents, window, True, CPU)
    assert torch.equal(
        mask_of(plan, 14, 14), torch.block_diag(*(wanted(n, n, 0, window) for n in (1, 6, 2, 5)))
    )
    assert [(launch.queries, launch.keys) for launch in plan.launches] == [(range(14), range(14))]


@pytest.mark.parametrize("window", [Window(None, 0), Window(8, 0), Window(8, 8)], ids=str)
def test_launches_do_not_grow_with_the_batch(window):
    keep = torch.arange(64) < torch.arange(1, 65)[:, None]
    assert len(padded_schedule(keep.numpy(), 64, 0, window, CPU).launches) <= 3
