"""Each of torch's private names that we use exists, and losing one costs exactly what the report says."""

import json

import pytest
import torch

from rocm_accel import registry
from rocm_accel.system import devices, public_equivalents, torch_internals
from tests.adapters.transformers.models import IS_V5
from tests.support import run_python

ONLY_IN_GPU_BUILDS = ("end_pool_allocation", "current_raw_stream", "current_device", "empty_host_cache")
#: The model below is no hybrid, and so has no convolution.
OPS = {"rope", "attention", "norm", "glu", "experts", "loss", "lora"}
MASKS, STAND_INS = {"attention"}, {"attention", "loss"}
#: These have a public equivalent, and cost the ops that are given here only if that is lost too.
WITH_AN_EQUIVALENT = {
    "are_functorch_transforms_active": OPS,
    "forward_ad_level": OPS,
    "is_jit_tracing": OPS,
    "TorchDispatchMode": {"rope", "norm", "glu", "experts", "lora"},
}
#: A padded training step loses these ops with each name. Any other name costs it none.
COSTS = {
    "dispatch_stack_length": OPS,
    "native_sdpa": {"attention"},
    "base_of": {"loss"},
    **dict.fromkeys(("schema_of", "no_torch_function", "tracing_context", "UnsupportedOperator"), MASKS),
    **dict.fromkeys(("make_wrapper_subclass", "forbid_data_pointer"), STAND_INS),
    **dict.fromkeys(("DisableTorchFunction", "tree_map_only"), STAND_INS),
}
#: A step on a CPU, with the default settings, never asks for these.
NOT_ASKED_FOR = {*ONLY_IN_GPU_BUILDS, "gpu_sleep", "default_store", "CheckpointWrapper", "jagged_ops"}
if devices.torch_release() < (2, 8):
    # Attention is not routed under these compilers in any case.
    NOT_ASKED_FOR |= {
        "saving_hooks",
        "FunctionalTensor",
        "has_data_mutation",
        "DispatchKey",
        "ExcludeDispatchKeyGuard",
    }
#: All the names that cost no op are lost in one trial, which shows that none of them costs one alone.
FREE = [name for name in torch_internals.NAMES if name not in COSTS]
TRIALS = {
    "nothing": [],
    "free": FREE,
    **{name: [name] for name in COSTS},
    **{name: [name, "its equivalent"] for name in WITH_AN_EQUIVALENT},
}


@pytest.fixture(scope="module")
def outcomes():
    """Each trial runs in a fork of one process, which has imported the model but patched nothing.

    Autograd refuses a fork of a process that has seen a GPU.
    """
    result = run_python(
        f"""
        import json, os, peft, torch, traceback
        import rocm_accel
        from rocm_accel.system import public_equivalents, torch_internals
        from tests.adapters.transformers.models import batch, build

        sizes = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, mlp_only_layers=[0])
        model, inputs = build("qwen3_moe", **sizes), batch("left")
        adapters = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(adapters, model).requires_grad_()

        def step():
            model.zero_grad()
            loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
            loss.backward()
            return loss, model.model.embed_tokens.weight.grad

        def lose(names):
            if "its equivalent" in names:
                delattr(public_equivalents, names[0])
            for name in torch_internals.NAMES.keys() & names:
                torch_internals.NAMES[name] = (f"torch:_moved_{{name}}", torch_internals.NAMES[name][1])
            rocm_accel.enable(anywhere=True)
            torch.testing.assert_close(step(), stock, atol=1e-5, rtol=1e-4)
            report = rocm_accel.report().to_dict()
            return [route["op"] for route in report["routes"] if route["backend"] != "host"], report["notes"]

        stock = step()
        for trial, names in {TRIALS!r}.items():
            if not os.fork():
                try:
                    outcome = lose(names)
                except BaseException:
                    outcome = traceback.format_exc()
                print(json.dumps([trial, outcome]), flush=True)
                os._exit(0)
            os.wait()
    """,
        CUDA_VISIBLE_DEVICES="",
    )
    return dict(map(json.loads, result.stdout.splitlines()))


def lost_and_notes(outcomes, trial):
    assert not isinstance(outcomes[trial], str), outcomes[trial]
    routed, notes = outcomes[trial]
    # Before version 5, transformers has no registry for the experts.
    return set(outcomes["nothing"][0]) - set(routed), [note for note in notes if "this torch has no" in note]


def note(name, outcome):
    return f"this torch has no torch._moved_{name}, so {outcome}: {torch_internals.NAMES[name][1]}"


@pytest.mark.parametrize("name", torch_internals.NAMES)
def test_it_exists(name):
    if name == "saving_hooks" and devices.torch_release() < (2, 8):
        pytest.skip("torch 2.8 added it")
    if name in ONLY_IN_GPU_BUILDS and not (torch.version.cuda or torch.version.hip):
        pytest.skip("a CPU build of torch has no such name")
    assert torch_internals.find(name) is not None
    assert not [note for note in torch_internals.notes() if "equivalent" in note]


def test_with_every_name_all_ops_are_routed(outcomes):
    assert set(registry.OPS) == {*OPS, "conv"}
    assert set(outcomes["nothing"][0]) == (OPS if IS_V5 else OPS - {"experts"})
    assert lost_and_notes(outcomes, "nothing") == (set(), [])


@pytest.mark.parametrize(("name", "cost"), {**COSTS, **WITH_AN_EQUIVALENT}.items())
def test_a_lost_name_costs_the_ops_that_its_note_names(outcomes, name, cost):
    assert lost_and_notes(outcomes, name) == (cost & set(outcomes["nothing"][0]), [note(name, "this is off")])
    feature = torch_internals.NAMES[name][1]
    assert cost == (OPS if feature == "every op" else OPS & set(feature.replace(",", "").split()))


def test_the_other_names_cost_no_op(outcomes):
    lost, notes = lost_and_notes(outcomes, "free")
    assert lost == set()
    for name in WITH_AN_EQUIVALENT:
        assert note(name, "a public equivalent keeps this on") in notes
    # Of several names that one feature needs, only the first that is missed has a note.
    off = {text.partition("so this is off: ")[2] for text in notes}
    assert {torch_internals.NAMES[name][1] for name in {*FREE} - {*WITH_AN_EQUIVALENT, *NOT_ASKED_FOR}} <= off


def test_the_public_equivalents_answer_as_the_private_names_do():
    def answers(source):
        level = source.forward_ad_level(torch.autograd.forward_ad)
        return source.are_functorch_transforms_active(), level, bool(source.is_jit_tracing())

    def ask(x):
        assert answers(public_equivalents) == answers(torch_internals)
        seen.add(answers(public_equivalents))
        return x.sum()

    seen, x = set(), torch.ones(2)
    for run in (ask, torch.func.vmap(ask), torch.func.grad(ask)):
        run(x)
    with torch.autograd.forward_ad.dual_level():
        ask(x)
    torch.jit.trace(ask, x, check_trace=False)
    assert seen == {(False, -1, False), (True, -1, False), (False, 0, False), (False, -1, True)}
    assert public_equivalents.TorchDispatchMode is torch_internals.TorchDispatchMode


@pytest.mark.parametrize("name", ["dispatch_stack_at", "function_stack_at", "function_stack_length"])
def test_a_mode_that_torch_does_not_show_counts_as_foreign(name):
    result = run_python(f"""
        import contextlib, torch
        from torch.utils.flop_counter import FlopCounterMode
        from rocm_accel.system import torch_internals

        torch_internals.NAMES[{name!r}] = ("torch:_moved", "")
        from rocm_accel.running.contexts import foreign_mode
        from rocm_accel.running.interception import why_intercepted

        for mode in (contextlib.nullcontext(), torch.device("cpu"), FlopCounterMode(display=False)):
            with mode:
                print(bool(foreign_mode()), bool(why_intercepted()), end=" ")
    """)
    in_modes = "False False True True" if name == "dispatch_stack_at" else "True False False False"
    assert result.stdout == f"False False {in_modes} "


@pytest.mark.parametrize("is_lost", [False, True])
def test_direct_apply_differentiates_with_or_without_its_name(monkeypatch, is_lost):
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    monkeypatch.setattr(torch_internals, "_notes", {})
    if is_lost:
        monkeypatch.setitem(torch_internals.NAMES, "bare_apply", ("torch:_moved", "speed"))
    apply, x = torch_internals.direct_apply(Double), torch.ones((), requires_grad=True)
    assert (apply == Double.apply, len(torch_internals.notes())) == (is_lost, is_lost)
    assert torch.autograd.grad(apply(x), x) == (2,)
