"""The aotriton back end against a strict double of each ROCm release. None of this runs on an AMD GPU."""

import pytest
import torch

import rocm_accel
from rocm_accel.libraries import aotriton_install
from rocm_accel.ops.attention.backends.aotriton import AotritonAttention
from tests import formulas
from tests.adapters.transformers.models import batch, build, logits_and_gradients
from tests.doubles.rocm import RELEASES, Build
from tests.ops.attention.cases import CASES, CAUSAL, Case
from tests.support import assert_near, results_and_gradients

FP16 = 2 * torch.finfo(torch.float16).eps


def served_by(case, routes, dtype=torch.float16):
    routes.reset()
    ours, _, exact = case.run("cpu", dtype)
    assert_near(ours, exact, FP16 if dtype == torch.float16 else 1e-5)
    (backend,) = routes.backends("attention")
    return backend


@pytest.mark.parametrize("release", RELEASES)
def test_every_call_is_right_on_every_release(rocm, routes, release):
    rocm(release)
    for name, case in CASES.items():
        assert served_by(case, routes) == "aotriton", name
    for name in ("square-causal", "packed-unequal-window", "tall-sinks", "narrow-values", "bias-by-key"):
        assert served_by(CASES[name], routes, torch.float32) == "aotriton", name


@pytest.mark.parametrize(
    ("name", "releases_on_flash"),
    [
        ("packed-causal", set(RELEASES) - {"2.7", "2.8", "2.9"}),
        ("packed-decode-window", set(RELEASES)),
        ("tall-causal", set(RELEASES)),
        ("square-window", set(RELEASES) - {"2.6", "2.7", "2.8", "2.9"}),
        ("square-band", set(RELEASES) - {"2.6", "2.7", "2.8", "2.9"}),
        ("wide-causal", set(RELEASES) - {"2.6", "2.7", "2.8"}),
        ("wide-window", set(RELEASES) - {"2.6", "2.7", "2.8", "2.9", "main"}),
        ("packed-unequal-window", set()),
        ("bias-causal", set()),
    ],
)
@pytest.mark.parametrize("release", RELEASES)
def test_flash_is_used_wherever_it_means_the_same(rocm, routes, release, name, releases_on_flash):
    double = rocm(release)
    assert served_by(CASES[name], routes) == "aotriton"
    assert set(double.launches) == {"flash" if release in releases_on_flash else "efficient"}


@pytest.mark.parametrize("form", ["left", "right", "packed"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:.*looks packed")
def test_a_model_is_routed_without_anywhere(rocm, routes, model_type, form):
    def run():
        return logits_and_gradients(
            build(model_type, dtype=torch.float16, initializer_range=0.05), batch(form)
        )

    stock = run()
    rocm("2.11")
    rocm_accel.enable(
        attention="aotriton", strict=True, **dict.fromkeys(("rope", "norm", "glu", "experts"), "host")
    )
    assert_near(run(), stock, 8 * FP16)
    assert routes.calls("attention") == {"aotriton": 2}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("release", ["2.6", "2.13"])
def test_dropout_keeps_both_parts_of_its_state(rocm, routes, release, dtype):
    rocm(release)
    q, k, v = (x.requires_grad_() for x in Case().inputs("cpu", dtype))
    state = torch.get_rng_state()
    out = rocm_accel.attention(q, k, v, dropout=0.5)
    (grad_v,) = torch.autograd.grad(out, v, out.detach())
    assert torch.isclose(out.double().square().sum(), (v.double() * grad_v).sum(), rtol=FP16)
    # Vetting ran during the first call only, and must not have moved the random stream.
    torch.set_rng_state(state)
    assert torch.equal(out, rocm_accel.attention(q, k, v, dropout=0.5))
    assert routes.calls("attention") == {"aotriton": 2}


def test_values_laid_out_unlike_their_keys(rocm, routes):
    rocm("2.9")
    q, k, v = Case(heads=(2, 2)).inputs("cpu", torch.float16)
    inputs = q, k.transpose(1, 2).contiguous().transpose(1, 2), v
    exact = results_and_gradients(formulas.attend, inputs, torch.float64)
    assert_near(results_and_gradients(rocm_accel.attention, inputs), exact, FP16)
    assert routes.backends("attention") == {"aotriton"}


@pytest.mark.parametrize(
    ("machine", "case", "reason"),
    [
        (Build((2, 5), (0, 7, 0)), Case(), "AOTriton 0.7.0 is too old"),
        (Build((2, 6), (0, 8, 0)), CASES["packed-causal"], "AOTriton 0.8.0 is wrong with padding"),
        (Build((2, 6), (0, 8, 0)), CASES["bias"], "AOTriton 0.8.0 is wrong with padding"),
        (Build((2, 6), (0, 8, 0)), CASES["square-causal"], None),
        (Build((2, 6), (0, 8, 2)), Case(dims=(264, 264)), "up to 256 on gfx942, not 264"),
        (Build((2, 9), (0, 11, 0), "gfx950"), Case(dims=(512, 512)), None),
        (Build((2, 9), (0, 11, 0), "gfx950"), Case(dims=(520, 520)), "heads of 520 (at most 512)"),
        (Build((2, 8), (0, 10, 0), "gfx1100"), Case(dims=(512, 512)), None),
        (Build((2, 13), (0, 12, 0), "gfx1151"), Case(dims=(64, 512)), "up to 256 on gfx1151"),
        (Build((2, 13), (0, 12, 0), "gfx1201"), Case(dims=(192, 128)), None),
    ],
)
def test_rules_by_version_and_architecture(rocm, routes, machine, case, reason):
    double = rocm(machine)
    assert served_by(case, routes) == ("host" if reason else "aotriton")
    assert (reason or "") in routes.reasons("attention")
    assert bool(double.launches) == (reason is None)


@pytest.mark.parametrize(
    ("release", "warn_only", "heads", "backend"),
    [
        ("2.8", False, (2, 2), "aotriton"),
        ("2.11", False, (2, 2), "host"),
        ("2.11", False, (4, 2), "aotriton"),
        ("2.13", False, (2, 2), "aotriton"),
        ("2.13", True, (2, 2), "host"),
        (Build((2, 11), (0, 11, 2), "gfx90a"), False, (2, 2), "aotriton"),
    ],
)
def test_deterministic_mode(rocm, routes, release, warn_only, heads, backend):
    rocm(release)
    case = Case(heads=heads, options=CAUSAL)
    assert served_by(case, routes) == "aotriton"
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        assert served_by(case, routes) == backend
    finally:
        torch.use_deterministic_algorithms(False)
    assert ("deterministic backward" in routes.reasons("attention")) == (backend == "host")


def test_a_preference_for_ck_is_noticed_at_any_time(rocm, routes):
    double = rocm("2.11")
    for library, backend in (("Ck", "host"), ("AOTriton", "aotriton"), ("Ck", "host")):
        double.library = library
        assert served_by(Case(), routes) == backend
    assert "prefer CK" in routes.reasons("attention")


def test_an_experimental_architecture_names_its_switch(rocm, routes):
    rocm(Build((2, 9), (0, 11, 0), "gfx1100")).selector_accepts = False
    assert served_by(Case(), routes) == "host"
    assert "on gfx1100: TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in routes.reasons("attention")


@pytest.mark.parametrize("other_pack", [None, "amd-gfx950", "amd-gfx11xx"])
def test_missing_images_are_refused_before_any_launch(rocm, routes, other_pack):
    images = rocm("2.11").images
    images.rename(images.with_name(other_pack)) if other_pack else images.rmdir()
    assert served_by(Case(), routes) == "host"
    assert "aotriton.images beside the library has no kernels for gfx942" in routes.reasons("attention")


def test_a_dropped_error_code_is_caught_by_vetting(rocm, routes):
    rocm("2.11").writes_nothing = True
    with pytest.warns(RuntimeWarning, match="'aotriton' is barred"):
        assert served_by(Case(), routes) == "host"
    assert "aotriton: failed vetting: the output is off by" in routes.reasons("attention")


def test_vetting_finds_a_fault_in_the_backward_of_long_calls(rocm, routes):
    rocm("2.12-amd", long_trials=True).wrong_backward_from = 4096
    with pytest.warns(RuntimeWarning, match="'aotriton' is barred.*query gradient is off"):
        assert served_by(Case(options=CAUSAL), routes) == "host"


@pytest.mark.parametrize("name", ["packed-causal", "packed-decode-window", "wide-window", "bias-causal"])
def test_the_long_trials_pass_for_each_form_of_lengths(rocm, routes, monkeypatch, name):
    rocm("2.11")
    monkeypatch.setattr(AotritonAttention, "long_trial_lengths", (512,))
    assert served_by(CASES[name], routes) == "aotriton"


def test_a_build_that_is_not_what_its_version_says(rocm, routes):
    rocm("2.11").build = RELEASES["2.7"]
    with pytest.warns(RuntimeWarning, match="log-sum-exp is off"):
        assert served_by(CASES["square-sinks"]._replace(options=CAUSAL), routes) == "host"


def test_the_version_comes_from_the_mapped_library_then_the_header(rocm, tmp_path):
    rocm("2.11")
    system = tmp_path / "opt rocm"
    system.mkdir()
    (system / "libaotriton_v2.so.0.12.50").touch()
    (system / "libaotriton_v2.so").symlink_to("libaotriton_v2.so.0.12.50")
    names = ("libaotriton_TEprivate_v2.so.0.9.0", "libaotriton_v2.so")
    (tmp_path / "maps").write_text(
        "".join(f"7f00-7f01 r-xp 0 08:01 12   {system / name}\n" for name in names)
    )
    assert aotriton_install.find() == ((0, 12, 50), system)

    (tmp_path / "maps").unlink()
    next((tmp_path / "lib").glob("*.so*")).rename(tmp_path / "lib/libaotriton_v2.so")
    assert aotriton_install.find() is None
    (tmp_path / "include/aotriton").mkdir(parents=True)
    (tmp_path / "include/aotriton/config.h").write_text(
        "/* #undef AOTRITON_VERSION_MAJOR */\n#define AOTRITON_VERSION_MINOR 10\n"
    )
    assert aotriton_install.find() == ((0, 10, 0), tmp_path / "lib")


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize(
    ("release", "name", "backend", "why"),
    [
        ("2.13", "square-causal", "aotriton", ""),
        ("2.13", "wide-window", "aotriton", ""),
        ("2.13", "bias-causal", "aotriton", ""),
        ("2.13", "packed-causal", "triton", "aotriton: it would wait for the lengths"),
        ("2.13", "tall-causal", "triton", "in several launches"),
        ("2.8", "square-window", "triton", "aotriton: it would take the call in tiles"),
    ],
)
def test_it_is_ahead_of_our_kernel_where_one_launch_and_no_wait_do(
    rocm, own_attention, routes, release, name, backend, why
):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the imitation needs CPU tensors, which Triton takes only in its interpreter")
    rocm(release)
    assert served_by(CASES[name], routes) == backend
    assert why in routes.reasons("attention")
