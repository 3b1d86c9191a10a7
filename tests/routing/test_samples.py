"""A failure of ``verify`` bars a kernel for real models too, so unlucky inputs must not cause one."""

import pytest
import torch

from rocm_accel import registry
from rocm_accel.ops.experts.backends.base import ExpertsBackend
from rocm_accel.routing import samples
from rocm_accel.routing.tolerance import Truncated
from tests.support import truncated


def error_share(op, case, backend, dtype, seed, tokens=37):
    """The largest error, as a share of what the case allows."""
    sample = registry.cases(op).CASES[case].sample(samples.Inputs(torch.device("cpu"), dtype, seed), tokens)
    return samples.check(sample, backend, samples.exact_results(sample)) / sample.tolerance


@pytest.mark.parametrize(
    ("op", "case", "dtype", "seeds"),
    [
        ("experts", "a width of 1", torch.bfloat16, 500),
        ("attention", "window, sinks, heads of 64", torch.float16, 100),
    ],
)
def test_cases_with_few_independent_values_pass_a_right_back_end(op, case, dtype, seeds):
    backend = registry.backend(op, "torch")
    assert max(error_share(op, case, backend, dtype, seed) for seed in range(seeds)) < 0.5


@pytest.mark.parametrize(("case", "tokens"), [("Qwen3", 37), ("a width of 1", 37), ("a width of 1", 4096)])
def test_experts_that_truncate_are_caught(case, tokens):
    class Truncating(ExpertsBackend):
        def activate(self, projected, activation):
            return truncated(activation.apply(projected.float()))

    with pytest.raises(Truncated):
        error_share("experts", case, Truncating(), torch.bfloat16, 0, tokens)
