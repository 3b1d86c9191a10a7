"""What is replaced and put back, and which calls stay with Megatron."""

import re
import sys
from types import ModuleType

import pytest
import torch
from megatron.core import package_info
from megatron.core.models.common.embeddings import rope_utils, rotary_pos_embedding
from torch.utils.checkpoint import checkpoint

import rocm_accel
from rocm_accel.measuring.workloads import megatron
from rocm_accel.routing.samples import Inputs, ModelShape
from tests.adapters.megatron.support import YARN, against_stock, bounds_of, dense, needs_te, rotate, since
from tests.support import Scaling, assert_near, run_python

DENSE, PACKED = NAMES = ("_apply_rotary_pos_emb_bshd", "_apply_rotary_pos_emb_thd")


@pytest.fixture
def t(device):
    return torch.randn(6, 2, 3, 8, device=device)


@pytest.fixture
def freqs(device):
    return torch.randn(6, 1, 1, 8, device=device)


def status():
    return rocm_accel.report().to_dict()["hosts"]["megatron"]


def fork(monkeypatch, source):
    """Defines a function as if a fork had edited Megatron's file."""
    scope = {}
    exec(compile(source, rope_utils.__file__, "exec"), vars(rope_utils), scope)
    for name, function in scope.items():
        monkeypatch.setattr(rope_utils, name, function, raising=False)


def test_imported_names_are_reached_and_restored(t, freqs, routes, monkeypatch):
    originals = [getattr(rope_utils, name) for name in NAMES]
    rocm_accel.enable(anywhere=True, rope="triton")
    monkeypatch.setitem(sys.modules, "imported_later", later := ModuleType("imported_later"))
    vars(later).update({name: getattr(rope_utils, name) for name in NAMES})
    saved = getattr(rope_utils, DENSE)
    getattr(rotary_pos_embedding, DENSE)(t, freqs)
    assert (status()["state"], status()["version"]) == ("patched", package_info.__version__)
    rocm_accel.disable()
    for module in (rope_utils, rotary_pos_embedding, later):
        assert [getattr(module, name) for name in NAMES] == originals
    assert torch.equal(saved(t, freqs), dense(t, freqs))
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize("version", ["0.11.0", "0.22.0rc0"])
def test_other_versions_are_left_alone(version, t, freqs, routes, monkeypatch):
    monkeypatch.setattr(package_info, "__version__", version)
    rocm_accel.enable(anywhere=True)
    rotate(t, freqs)
    assert (status()["state"], status()["reason"]) == ("unsupported", "needs a version >=0.12,<0.22")
    assert routes.calls("rope") == {}


def test_another_package_of_that_name_is_not_imported(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/__init__.py").write_text("raise SystemExit(1)")
    code = f"import sys, rocm_accel; sys.path.insert(0, {str(tmp_path)!r}); print(rocm_accel.enable())"
    assert "it is not Megatron Core" in " ".join(run_python(code).stdout.split())


def test_a_function_that_lacks_a_parameter_is_left_alone(monkeypatch):
    original = getattr(rope_utils, DENSE)
    fork(monkeypatch, f"def {PACKED}(t, cu_seqlens, freqs): return t")
    rocm_accel.enable(anywhere=True)
    assert (status()["state"], getattr(rope_utils, DENSE)) == ("unsupported", original)
    assert "without rotary_interleaved" in status()["reason"]


def test_a_users_function_runs_as_it_is_in_packed_calls_too(t, freqs, device, routes, monkeypatch):
    monkeypatch.setattr(rope_utils, DENSE, lambda t, *_, **__: 2 * t)
    rocm_accel.enable(anywhere=True)
    assert torch.equal(rotate(t, freqs), 2 * t)
    assert torch.equal(rotate(t[:, 0], freqs, bounds_of([2, 4], device)), 2 * t[:, 0])
    assert routes.calls("rope") == {}
    assert f"rope_utils.{DENSE} is owned by tests" in status()["notes"][0]


def test_a_helper_that_is_patched_later_is_noticed(t, freqs, device, routes, monkeypatch):
    bounds = bounds_of([6], device)
    rocm_accel.enable(anywhere=True, rope="triton")
    rotate(t, freqs), rotate(t[:, 0], freqs, bounds)
    with monkeypatch.context() as patch:
        patch.setattr(rope_utils, "_rotate_half", lambda x, interleaved: 0 * x)
        assert torch.equal(rotate(t, freqs), t * freqs.cos())
        assert torch.equal(rotate(t[:, 0], freqs, bounds), t[:, 0] * freqs.cos()[:, 0])
    rotate(t, freqs)
    assert routes.calls("rope") == {"triton": 3, "host": 2}
    assert "it calls <lambda>, which tests put there" in routes.reasons("rope")


def test_a_users_positions_for_packed_rows_are_kept(t, freqs, device, routes, monkeypatch):
    monkeypatch.setattr(rope_utils, "_get_thd_freqs_on_this_cp_rank", lambda _, __, x, f, *___: -f[: len(x)])
    against_stock(lambda t: rotate(t, freqs, bounds_of([4], device)), [t[:4, 0]])
    assert routes.calls("rope") == {"triton": 1}


def test_a_fork_with_another_formula_keeps_it(t, freqs, routes, monkeypatch):
    fork(monkeypatch, "def _rotate_half(x, rotary_interleaved): return x.flip(-1)")
    against_stock(lambda t: rotate(t, freqs), [t])
    assert routes.calls("rope") == {"host": 1}
    assert "is not a rotation that we know" in routes.reasons("rope")


def test_a_forks_further_argument_goes_to_the_host(t, freqs, routes, monkeypatch):
    monkeypatch.setattr(rope_utils, "upstream", getattr(rope_utils, DENSE), raising=False)
    parameters = "t, freqs, rotary_interleaved=False, multi_latent_attention=False, mscale=1.0, gain=1"
    fork(monkeypatch, f"def {DENSE}({parameters}): return gain * upstream(t, freqs)")
    against_stock(lambda t: [dense(t, freqs), dense(t, freqs, gain=2)], [t])
    assert routes.calls("rope") == {"triton": 1, "host": 1}
    assert "was given gain, an argument that rocm_accel does not know" in routes.reasons("rope")
    rocm_accel.enable(anywhere=True, strict=True)
    with pytest.raises(RuntimeError, match="was given gain"):
        dense(t, freqs, gain=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t, f: dense(t, f, mscale=torch.tensor(YARN)), "not a plain number"),
        (lambda t, f: dense(t, f.double()), "the angles are float64"),
        (lambda t, f: dense(t, f.repeat(1, 1, 3, 1).cumsum(2)), "each head has angles of its own"),
        (lambda t, f: dense(t, f[0, 0]), "and its angles 2"),
        (lambda t, f: dense(t.contiguous(memory_format=torch.channels_last), f), "not neighbours"),
        (lambda t, f: dense(t, f, True, True), "together with rotary_interleaved"),
        (lambda t, f: dense(t[:, :0], f), "nothing to compute"),
    ],
)
def test_odd_calls_are_megatrons(change, reason, t, freqs, routes):
    expected = change(t, freqs)
    rocm_accel.enable(anywhere=True)
    assert torch.equal(change(t, freqs), expected)
    assert routes.calls("rope") == {"host": 1}
    assert reason in routes.reasons("rope")


@pytest.mark.parametrize(
    "call",
    [
        lambda t, f: rotate(t, f[:5]),
        lambda t, f: rotate(t[:1], f),
        lambda t, f: dense(t[:, 0], f),
        lambda t, f: rotate(t, f.repeat(2, 1, 1, 1)),
        lambda t, f: rotate(t, f.repeat(1, 1, 1, 2)),
        lambda t, f: rotate(t, None),
        lambda t, f: dense(t, f, unheard_of=1),
        lambda t, f: dense(t[:, 0], f[:, 0], True),
        lambda t, f: rotate(t[:, 0], f, bounds_of([2, 2], t.device)),
        lambda t, f: rotate(t[:, 0], f, bounds_of([4, 4], t.device)),
        lambda t, f: rotate(t[:, 0], f, bounds_of([8, -2], t.device)),
        lambda t, f: rotate(t[:, 0], f[:3], bounds_of([2, 4], t.device)),
    ],
)
def test_bad_input_ends_as_in_stock(call, t, freqs):
    """From 0.20, Megatron takes bounds that do not fit."""
    try:
        expected = call(t, freqs)
    except Exception as error:
        expected = error
    rocm_accel.enable(anywhere=True)
    if isinstance(expected, Exception):
        with pytest.raises(type(expected), match=re.escape(str(expected))):
            call(t, freqs)
    else:
        assert_near([call(t, freqs)], [expected], 1e-6)


def test_a_packed_call_that_is_the_hosts_is_counted_once(t, freqs, device, routes):
    rocm_accel.enable(anywhere=True)
    with Scaling():
        rotate(t[:, 0], freqs, bounds_of([2, 4], device))
    assert routes.calls("rope") == {"host": 1}
    assert "Scaling is active" in routes.reasons("rope")


def test_the_compiler_traces_megatrons_code_in_one_graph(t, freqs, routes):
    torch.compiler.reset()
    expected = dense(t, freqs, mscale=YARN)
    rocm_accel.enable(anywhere=True)
    compiled = torch.compile(lambda t: dense(t, freqs, mscale=YARN), backend="eager", fullgraph=True)
    assert torch.equal(compiled(t), expected)
    assert routes.backends("rope") == {"host"}
    assert "torch.compile traced the host's code" in routes.reasons("rope")


def test_a_compiled_packed_call_breaks_its_graph_as_in_stock(t, freqs, device, routes):
    torch.compiler.reset()
    bounds = bounds_of([2, 4], device)
    expected = rotate(t[:, 0], freqs, bounds)
    rocm_accel.enable(anywhere=True)
    assert_near([torch.compile(rotate, backend="eager")(t[:, 0], freqs, bounds)], [expected], 1e-6)
    assert "torch.compile traced the host's code" in routes.reasons("rope")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_takes_its_forwards_route(reentrant, t, freqs, routes):
    def step(then):
        leaf = t.clone().requires_grad_()
        out = checkpoint(lambda x: rotate(x, freqs, mscale=YARN).sin(), leaf, use_reentrant=reentrant)
        then()
        out.backward(t)
        return [out.detach(), leaf.grad]

    expected = step(rocm_accel.disable)
    rocm_accel.enable(anywhere=True, rope="triton")
    assert_near(step(rocm_accel.disable), expected, 1e-6)
    assert routes.calls("rope") == {"triton": 2}


def test_autocast_keeps_the_tensors_dtype(t, freqs, device, routes):
    with torch.autocast(device.type, torch.bfloat16):
        against_stock(lambda t: rotate(t, freqs, mscale=YARN), [t])
    assert routes.calls("rope") == {"triton": 1}


@needs_te
@since(0, 16)
@pytest.mark.filterwarnings("ignore:mscale")
def test_fused_calls_are_counted_for_transformer_engine_alone(t, freqs, device):
    def calls():
        rows = rocm_accel.report().to_dict()["routes"]
        return [sum(r["calls"] for r in rows if r["host"] == h) for h in ("transformer_engine", "megatron")]

    bounds = bounds_of([2, 4], device)
    expected = [rotate(t, freqs), rotate(t[:, 0], freqs[:4], bounds), rotate(t, freqs, mscale=YARN)]
    rocm_accel.enable(anywhere=True, rope="triton", strict=True)
    te, own = calls()
    results = [rotate(t, freqs, fused=True), rotate(t[:, 0], freqs[:4], bounds, fused=True)]
    assert calls() == [te + 2, own]
    assert_near([*results, rotate(t, freqs, fused=True, mscale=YARN)], expected, 1e-6)
    assert calls() == [te + 2, own + 1]


def test_tune_and_warmup_make_a_call_of_megatrons(device, routes):
    (workload,) = (w for w in megatron.workloads(ModelShape().shrunk(), [4]) if w.host == "megatron")
    rocm_accel.enable(anywhere=True, rope="triton")
    workload.make(Inputs(device, torch.float32, seed=0))()
    assert routes.calls("rope") == {"triton": 1}
