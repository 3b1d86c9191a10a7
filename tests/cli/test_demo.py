from rocm_accel.cli.main import main
from tests.support import ATTENTION


def test_demo(capsys, routes):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    for expected in (
        "last loss",
        "48 of 48 the same",
        "training",
        "generation",
        "peak GPU memory",
        "kept for the backward",
        "back end",
    ):
        assert expected in output
    assert ATTENTION in routes.backends("attention")
    assert routes.backends("rope") - {"host"}
