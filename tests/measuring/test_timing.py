import pytest
import torch

from rocm_accel.measuring.timing import Contender, measure

EXACT = [torch.ones(8)]


def off_by(name, error, **options):
    return Contender(name, lambda: lambda: [EXACT[0] + error], **options)


def rows_of(*contenders, **options):
    """The clock is made up: it gives the work's first element as its time."""
    return measure(contenders, EXACT, torch.float32, lambda work: [float(work()[0][0])] * 2, 2, **options)


@pytest.mark.parametrize(
    ("baseline", "error", "is_right"),
    [(0, 1e-6, True), (0, 1e-4, False), (0.01, 0.019, True), (0.6, 1, False), (0, torch.nan, False)],
)
def test_a_contender_may_err_about_as_much_as_the_baseline(baseline, error, is_right):
    _, row = rows_of(off_by("baseline", baseline), off_by("other", error))
    assert (row["problem"] is None, row["seconds"] is not None) == (is_right, is_right)


def test_a_baseline_that_fails_costs_the_others_only_their_ratio():
    failed, row = rows_of(Contender("baseline", lambda: 1 / 0), off_by("other", 0.0625), baseline_error=0.05)
    assert failed["problem"] == "failed: ZeroDivisionError: division by zero"
    assert (row["seconds"], row["time_over_baseline"]) == (1.0625, None)


def test_one_that_is_not_checked_is_still_timed():
    _, row = rows_of(off_by("baseline", 0), off_by("copy", 2, checked=False))
    assert (row["error"], row["time_over_baseline"]) == (None, 3)
