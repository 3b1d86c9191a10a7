import pytest
import torch

from rocm_accel.ops.loss.call import LossCall
from rocm_accel.ops.loss.runner import baseline_of
from rocm_accel.routing.op import Baseline


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "baseline"),
    [(8192, 128256, Baseline.UNFUSED), (8192, 256, Baseline.SMALL), (1000, 128256, Baseline.SMALL)],
)
def test_off_the_cpu_small_calls_stay_with_the_host(tokens, vocabulary, baseline):
    with torch.device("meta"):
        call = LossCall(
            torch.empty(tokens, 2048), torch.empty(vocabulary, 2048), None, None, torch.empty(tokens)
        )
    assert baseline_of(call) is baseline
