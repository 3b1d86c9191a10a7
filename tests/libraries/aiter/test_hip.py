"""The guards around AITER's HIP kernels, through its real Python and stubs of its compiled modules.

None of this runs on an AMD GPU.
"""

import importlib
import inspect

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.ops.attention.backends.aiter_hip import AiterAttention
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from rocm_accel.routing import router, samples
from rocm_accel.running.binding import run_on
from tests import formulas
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.doubles.aiter_machine import ROUNDS, TRUNCATES
from tests.doubles.aiter_machine.modules import calls
from tests.ops.attention.cases import CASES, CAUSAL, Case
from tests.support import assert_near, results_and_gradients

ANGLES = torch.randn(6, 8)


@pytest.fixture
def aiter(aiter, no_child_trial, monkeypatch):
    def install(*args, long_trials=False, **settings):
        # They take a CPU about a second for each kind of call.
        monkeypatch.setattr(AiterAttention, "picks_kernels_by_length", long_trials)
        machine = aiter(*args, **settings)
        rocm_accel.enable(rope="aiter,torch", attention="aiter")
        return machine

    return install


def rotate(x):
    return formulas.rotate(x, ANGLES.cos()[: x.shape[1], None], ANGLES.sin()[: x.shape[1], None])


def served_by(case, routes, dtype=torch.bfloat16):
    routes.reset()
    ours, _, exact = case.run("cpu", dtype)
    assert_near(ours, exact, 2 * torch.finfo(dtype).eps)
    return routes.backends("attention")


@pytest.mark.parametrize("version", ["0.1.11", "0.1.12", "0.1.20"])
def test_a_last_stride_other_than_one(aiter, routes, version):
    aiter(version)
    x = torch.randn(2, 3, 8, 2).transpose(2, 3).requires_grad_()
    outs = rocm_accel.rope(x, angles=ANGLES), rotate(x)
    ours, expected = ([out.detach(), *torch.autograd.grad(out.sum(), x)] for out in outs)
    assert_near(ours, expected, 1e-6)
    assert routes.calls("rope") == {"aiter": 1}
    taken_as_it_is = calls[-2][1]["input"].data_ptr() == x.data_ptr()
    assert taken_as_it_is == (version == "0.1.11")


def test_rows_with_their_own_tables_are_flattened_without_a_copy(aiter):
    aiter()
    q, k = (torch.randn(2, 5, heads, 8).transpose(1, 2) for heads in (4, 2))
    cos, sin = torch.randn(2, 2, 5, 8)
    out, _ = rocm_accel.rope(q, k, cos=cos, sin=sin, layout="bhsd")
    assert_near([out], [formulas.rotate(q, cos[:, None], sin[:, None])], 1e-6)
    name, arguments = calls[-1]
    assert (name, arguments["input_x"].shape) == ("rope_cached_2c_fwd_impl", (10, 1, 4, 8))
    for parameter, tensor in {"input_x": q, "input_y": k, "cos": cos, "output_x": out}.items():
        assert arguments[parameter].data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize(("version", "elements"), [("0.1.11", 2**31), ("0.1.12", 2**30)])
def test_32_bit_offsets(aiter, routes, version, elements):
    aiter(version)
    # Untouched pages are never committed.
    buffer = torch.empty(elements + 64, dtype=torch.float16)
    x = buffer.as_strided((2, 1, 1, 8), (elements, 8, 8, 1)).copy_(torch.randn(2, 1, 1, 8))
    assert_near([rocm_accel.rope(x, angles=ANGLES)], [rotate(x.double())], 2**-10)
    assert routes.calls("rope") == {"aiter": 1}


@pytest.mark.parametrize(
    ("bounds", "reason"),
    [([0, 3, 5], "belong to no sequence"), ([0, 1, 8], "longer than the table"), ([0, 2, 8], "")],
)
def test_packed_bounds_are_checked_before_the_call(aiter, routes, bounds, reason):
    aiter()
    x, options = torch.randn(8, 2, 8), {"angles": ANGLES, "layout": "thd", "cu_seqlens": torch.tensor(bounds)}
    ours = rocm_accel.rope(x, **options)
    assert routes.calls("rope") == {"torch" if reason else "aiter": 1}
    assert reason in routes.reasons("rope")
    rocm_accel.enable(rope="host")
    torch.testing.assert_close(ours, rocm_accel.rope(x, **options), equal_nan=True)


def test_the_2d_kernel(aiter):
    aiter()
    x, (cos, sin) = torch.randn(2, 6, 2, 8), torch.randn(2, 5, 4)
    call = RopeCall.of((x,), cos, sin, RopeForm("bshd", 4, image_width=3), x.dtype)

    def formula(x):
        rows = [0, 0, 0, 1, 1, 1], [2, 3, 4, 2, 3, 4]
        halves = zip(x.chunk(2, -1), rows, strict=True)
        return torch.cat([formulas.rotate(half, cos[at, None], sin[at, None]) for half, at in halves], -1)

    backend = router.find("test", "rope", (call,)).backend
    ours = results_and_gradients(lambda x: run_on(backend, call.rotating(x)), [x])
    assert_near(ours, results_and_gradients(formula, [x], torch.float64), 1e-6)
    assert [name for name, _ in calls[-2:]] == ["rope_2d_fwd_impl", "rope_2d_bwd_impl"]


def test_every_attention_call_without_a_bias(aiter, routes):
    aiter()
    for name, case in CASES.items():
        expected = "host" if case.bias or name == "only-itself" else "aiter"
        assert served_by(case, routes, torch.float16) == {expected}, name


@pytest.mark.parametrize("dims", [(128, 128), (192, 128)])
def test_sinks_and_a_window_of_one_where_the_assembly_kernel_qualifies(aiter, routes, dims):
    machine = aiter(architecture="gfx950")
    case = Case(130, 130, (2, 1), dims, sinks=True, options=CAUSAL)
    assert served_by(case, routes) == {"aiter"}
    assert machine.launches()[-2].startswith("fmha_v3_fwd")
    assert calls[-1][1]["v"].shape[-1] == 128
    assert served_by(case._replace(options={"window": (0, 0)}), routes) == {"host"}


@pytest.mark.parametrize("extra_keys", [0, 100])
@pytest.mark.parametrize("deterministic", [False, True])
def test_vetting_builds_every_module_that_a_length_can_pick(aiter, routes, deterministic, extra_keys):
    machine, builds = aiter(long_trials=True), []
    torch.use_deterministic_algorithms(deterministic)
    try:
        for length in (2, 64, 300):
            assert served_by(
                Case(length, length + extra_keys, (1, 1), (128, 128), options=CAUSAL), routes
            ) == {"aiter"}
            builds.append(machine.builds())
    finally:
        torch.use_deterministic_algorithms(False)
    assert builds[0] == builds[-1]


@pytest.mark.parametrize("batch_stride", [0, 2**31])
def test_keys_with_a_batch_stride_that_it_cannot_take(aiter, routes, batch_stride):
    aiter()
    q, grad = torch.randn(2, 2, 3, 1, 8).half()
    keys = torch.empty(2**31 + 24, dtype=torch.float16).as_strided(q.shape, (batch_stride, 8, 8, 1))
    keys[0], keys[1] = torch.randn(2, 3, 1, 8)
    outs = (
        rocm_accel.attention(q.requires_grad_(), keys, keys),
        formulas.attend(q.double(), *[keys.double()] * 2),
    )
    assert_near(*([out.detach(), *torch.autograd.grad(out, q, grad.to(out))] for out in outs), 2**-9)
    assert routes.calls("attention") == {"aiter": 1}


def test_deterministic_mode(aiter, routes):
    aiter()
    for deterministic in (False, True):
        torch.use_deterministic_algorithms(deterministic)
        try:
            assert served_by(Case(dims=(64, 64), options=CAUSAL), routes) == {"aiter"}
        finally:
            torch.use_deterministic_algorithms(False)
        assert calls[-1][1]["deterministic"] is deterministic


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("AITER_TRITON_ONLY", "1", "without its HIP ops: unset it"),
        ("ENABLE_CK", "0", "turns AITER's CK kernels off"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is barred")
def test_an_aiter_that_cannot_serve(aiter, routes, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    aiter("0.2.0")
    assert served_by(Case(), routes) == {"host"}
    assert reason in routes.reasons("attention")


def test_a_newer_attention_with_another_required_parameter(aiter, routes, monkeypatch):
    aiter("0.2.0")
    module = importlib.import_module("aiter.ops.mha")
    signature = inspect.signature(module._flash_attn_forward)
    layout = inspect.Parameter("layout", inspect.Parameter.KEYWORD_ONLY)
    signature = signature.replace(parameters=[*signature.parameters.values(), layout])
    monkeypatch.setattr(module._flash_attn_forward, "__signature__", signature, raising=False)
    with pytest.warns(RuntimeWarning, match="needs layout, which we do not know"):
        assert served_by(Case(), routes) == {"host"}


def test_a_newer_rope_with_another_signature(aiter, routes, monkeypatch):
    aiter("0.2.0")
    monkeypatch.setattr(
        importlib.import_module("aiter.ops.rope"), "rope_bwd_impl", lambda out, x, freqs, style: None
    )
    with pytest.warns(RuntimeWarning, match="rope_bwd_impl of AITER 0.2.0 has another signature"):
        rocm_accel.rope(torch.randn(1, 2, 1, 8), angles=ANGLES)
    assert routes.calls("rope") == {"torch": 1}


def test_an_architecture_that_it_does_not_build_for(aiter, routes):
    aiter("0.1.20", architecture="gfx908")
    assert served_by(Case(), routes) == {"host"}
    assert "AITER 0.1.20 does not build for gfx908" in routes.reasons("attention")


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_model_trains_on_it(aiter, routes, model_type):
    def run():
        return logits_and_gradients(
            build(model_type, dtype=torch.float16, initializer_range=0.05), batch("left")
        )

    stock = run()
    aiter()
    assert_near(run(), stock, 2**-6)
    assert routes.calls("rope") == routes.calls("attention") == {"aiter": 2}


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_dense_backward_gets_a_random_state_without_dropout(aiter, routes, head_dim):
    machine = aiter()
    assert served_by(Case(32, 32, (2, 1), (head_dim,) * 2, options=CAUSAL), routes) == {"aiter"}
    assert machine.launches()[-1] == ("mha_bwd" if head_dim == 256 else "fmha_v3_bwd atomics=32")


PACKED = Case((0, 3, 20), (0, 3, 20), (2, 1), (128, 128), options=CAUSAL)


@pytest.mark.parametrize(
    ("version", "architecture", "case", "reason"),
    [
        ("0.1.20", "gfx942", Case(1, 9, (2, 1), (192, 128)), "one query with grouped heads"),
        ("0.1.13.post1", "gfx950", PACKED, "a faulty packed, causal backward"),
        ("0.1.15", "gfx90a", PACKED, "an assembly kernel that gfx90a does not have"),
        ("0.1.20", "gfx1201", PACKED, "has no backward for gfx1201"),
    ],
)
def test_the_report_names_a_known_defect(aiter, routes, version, architecture, case, reason):
    aiter(version, architecture=architecture)
    assert served_by(case, routes) == {"host"}
    assert reason in routes.reasons("attention")


@pytest.mark.parametrize(
    ("op", "case", "variant"),
    [
        ("attention", "causal", "fmha_v3_fwd mode=5"),
        ("attention", "causal", "fmha_v3_fwd mode=3"),
        ("attention", "causal, packed", "fmha_v3_varlen_fwd mode=5"),
        ("rope", "transformers", "rope_cached_2c_fwd_impl pairs=2"),
        ("rope", "transformers, tables by row", "rope_cached_2c_bwd_impl pairs=2"),
        ("rope", "Megatron, interleaved", "rope_fwd_impl pairs=2"),
        ("rope", "Megatron, interleaved", "rope_bwd_impl pairs=4"),
        ("rope", "Megatron, packed", "rope_thd_fwd_impl pairs=2"),
        ("rope", "image", "rope_2d_fwd_impl pairs=2"),
    ],
)
def test_vetting_finds_a_fault_in_a_kernel_that_only_larger_calls_run(aiter, op, case, variant):
    aiter("0.1.20", long_trials=True, prebuilt=ROUNDS, faults={variant: "is wrong"})
    sample = registry.cases(op).CASES[case].sample(samples.Inputs(torch.device("cpu"), torch.bfloat16), 8)
    with pytest.warns(RuntimeWarning, match="'aiter' is barred.*is off by"):
        assert router.find("test", op, sample.calls).name != "aiter"


def test_prebuilt_modules_that_truncate_are_barred_with_the_remedy(aiter, routes):
    aiter(prebuilt=TRUNCATES)
    case = Case(dims=(64, 64), options=CAUSAL)
    with pytest.warns(RuntimeWarning, match="truncated and not rounded: .*set AITER_JIT_DIR.*warmup"):
        assert served_by(case, routes) == {"host"}
    assert served_by(case, routes, torch.float16) == {"aiter"}
