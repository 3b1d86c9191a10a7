import pytest

from rocm_accel.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["bench", "nothing"], {}, "no case starts with 'nothing'"),
        (["bench", "--exact", "norm"], {}, "no case is named 'norm'"),
        (["bench", "--plot", "chart.txt"], {}, "ends in .svg, .png, .pdf"),
        (["demo", "--model", "./no such folder"], {}, "cannot load './no such folder'"),
        (["demo"], {"ROCM_ACCEL_ROPE": "fast"}, "ROCM_ACCEL_ROPE: unknown name 'fast'"),
    ],
)
def test_a_mistake_gets_a_message(capsys, monkeypatch, arguments, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["doctor", "warmup", "verify", "tune", "run", "demo", "bench", "patch"])
def test_help_says_what_the_exit_code_means(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "Exits" in capsys.readouterr().out
