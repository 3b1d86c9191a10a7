import importlib.util
from pathlib import Path

import pytest
import torch

import rocm_accel
from rocm_accel.benchmarks.comparison import Comparison, Setup, measure
from rocm_accel.cli.main import main
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender


@pytest.mark.skipif(
    not importlib.util.find_spec("transformers.integrations.moe"), reason="from transformers 5"
)
def test_every_released_case_keeps_its_name(monkeypatch, capsys):
    monkeypatch.setattr(Setup, "has", lambda self, peer: True)
    monkeypatch.setattr(Setup, "has_aiter", lambda self: True)
    assert main(["bench", "--list"]) == 0
    released = Path(__file__).with_name("released_cases.txt").read_text().split()
    assert set(released) - set(capsys.readouterr().out.split()) == set()


def test_a_row_names_the_back_end_that_ran_and_a_wrong_one_has_no_figures(device):
    x = torch.randn(4, 64, device=device)
    exact = [torch.nn.functional.rms_norm(x, [64], eps=1e-6)]
    contenders = [
        Contender("stock", lambda: lambda: exact),
        Contender("ours", lambda: lambda: [rocm_accel.rms_norm(x)], lambda: session.enabled(norm="torch")),
        Contender("wrong", lambda: lambda: [2 * exact[0]]),
    ]
    stock, ours, wrong = measure(Comparison(contenders, "step", exact), Setup(device, x.dtype, True))[
        "results"
    ]
    assert (stock["routes"], ours["routes"], ours["problem"]) == ([], ["norm: torch"], None)
    assert bool(ours["peak_bytes"]) == x.is_cuda
    assert (wrong["problem"], wrong["seconds"], wrong["peak_bytes"]) == (
        "wrong: relative error 1.0e+00",
        None,
        None,
    )
