import json
import textwrap

import pytest
import torch
import transformers

from rocm_accel import registry
from rocm_accel.cli.main import main
from rocm_accel.libraries import triton_runtime
from rocm_accel.measuring import workloads
from rocm_accel.reporting.reasons import unavailable
from rocm_accel.system import child_process, errors


@pytest.fixture(autouse=True)
def _own_folders(monkeypatch, tmp_path, fresh_backends):
    if not torch.cuda.is_available():
        monkeypatch.setattr(
            triton_runtime, "refusals", lambda *_: [unavailable("the interpreter is too slow")]
        )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    workloads._workloads.cache_clear()


@pytest.fixture
def in_process(monkeypatch):
    """A child costs seconds, and would not see a test's doubles. Other tests start real ones."""

    def call(self, seconds, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise child_process.ChildFailed("raised", errors.summary(error)) from error

    monkeypatch.setattr(child_process.Child, "call", call)


@pytest.fixture
def in_children(monkeypatch, tmp_path):
    """Has every child process run some code first."""

    def install(code):
        (folder := tmp_path / "start-up").mkdir()
        (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.syspath_prepend(folder)

    return install


@pytest.fixture
def typical_cases_only(monkeypatch):
    for cases in map(registry.cases, registry.OPS):
        monkeypatch.setattr(cases, "CASES", dict([next(iter(cases.CASES.items()))]))


@pytest.fixture
def command(capsys):
    """Gives the exit code and the JSON."""

    def run(*arguments):
        capsys.readouterr()
        code = main([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def config_folder(tmp_path):
    def save(model_type="llama", **changes):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **sizes | changes)
        config.save_pretrained(tmp_path / model_type)
        return tmp_path / model_type

    return save
