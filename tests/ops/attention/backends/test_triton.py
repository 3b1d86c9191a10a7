"""Our own kernel against float64, on seeded random calls, and what it promises beside its results."""

import itertools
import random
from unittest import mock

import pytest
import torch

import rocm_accel
from rocm_accel import registry
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.tile import Tile
from rocm_accel.ops.attention import OP, TILED_HEADS, cu_seqlens, runner
from rocm_accel.ops.attention.backends import triton_backend, triton_launch, triton_tiles
from rocm_accel.ops.attention.call import CAUSAL, AttentionCall, Window
from rocm_accel.ops.attention.mask import Mask, TensorMasking
from rocm_accel.ops.attention.masking import uncut_schedule
from rocm_accel.routing import vetting
from tests import formulas
from tests.ops.attention.cases import CASES, Case
from tests.support import assert_as_accurate, assert_near, needs_gpu, results_and_gradients

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
ON_GPU = torch.cuda.is_available()
#: The interpreter gets bf16 wrong, and is slow. A GPU pays for each new head size with a compilation.
DTYPES, LONGEST = ((torch.float16, torch.bfloat16), 700) if ON_GPU else ((torch.float16,), 70)
SIZES = ((16, 16), (40, 24), (20, 36))


@pytest.fixture(autouse=True)
def _named(monkeypatch, unvetted):
    # These tests are the stricter check, and a trial for each kind of call would double their time.
    monkeypatch.setattr(vetting, "verdict", lambda *_: None)
    rocm_accel.enable(hosts=[], attention="triton", strict=True)


@pytest.fixture
def small_tiles(monkeypatch):
    """With these, calls that the interpreter can afford have unmasked steps, many blocks and split keys."""
    if not ON_GPU:
        tiles = dict.fromkeys(triton_tiles.KERNELS[:4], Tile(32, 16, 64, 4, 1))
        monkeypatch.setattr(triton_tiles, "chosen", lambda *_: tiles)
        monkeypatch.setattr(triton_launch, "_LEAST_SHARE", 16)
        monkeypatch.setattr(triton_runtime, "target", lambda _: triton_runtime.Target("gfx942", 64, 8))


def check(ours, formula, inputs):
    ours, unfused = (results_and_gradients(attend, inputs) for attend in (ours, formula))
    exact = results_and_gradients(formula, inputs, torch.float64)
    if exact[1].any():
        assert_as_accurate(ours, unfused, exact)
    else:
        # Where no query sees two keys, two gradients are exactly zero, and have no last place to count in.
        assert_near(ours, exact, torch.finfo(inputs[0].dtype).eps)


def random_options(rng):
    bounds = [rng.choice([None, least, 3, rng.randrange(1, LONGEST)]) for least in (1, 0)]
    window = Window(bounds[0], rng.choice([0, bounds[1]]))
    return window, rng.choice([None, 1.5]), rng.choice([(2, 2), (3, 1), (4, 2)]), rng.choice(SIZES)


@pytest.mark.parametrize("seed", range(30))
def test_random_calls_of_the_public_function(device, routes, small_tiles, seed):
    rng = random.Random(seed)
    window, softcap, heads, sizes = random_options(rng)
    queries, keys = rng.choice([1, 3, rng.randrange(1, LONGEST)]), rng.randrange(1, LONGEST)
    if seed % 2:
        key_lengths = [rng.choice([0, 1, rng.randrange(LONGEST)]) for _ in range(3)] + [keys]
        others = [rng.randrange(LONGEST // 2) for _ in range(3)] + [queries]
        query_lengths = rng.choice([key_lengths, [1] * 4, others])
        queries, keys = ((0, *itertools.accumulate(x)) for x in (query_lengths, key_lengths))
    options = {"window": tuple(window), "softcap": softcap, "align": rng.choice(["top_left", "bottom_right"])}
    case = Case(queries, keys, heads, sizes, sinks=rng.random() < 0.3, options=options)
    check(case.ours, case.formula, case.inputs(device, rng.choice(DTYPES)))
    assert routes.calls("attention") == {"triton": 1}


@pytest.mark.parametrize("name", ["only-itself", "odd-head-size", "wide-values", "one-key-head"])
def test_odd_calls(device, routes, name):
    check(CASES[name].ours, CASES[name].formula, CASES[name].inputs(device, torch.float16))
    assert routes.calls("attention") == {"triton": 1}


def random_mask(rng, window, queries, keys):
    """Gives a mask of two rows, and what it shows, worked out entry by entry."""
    first, key = rng.randrange(keys - queries + 1), torch.arange(keys)
    positions, parts = torch.arange(first, first + queries), [None] * 3
    left, right = (keys if bound is None else bound for bound in window)
    seen = ((key >= positions[:, None] - left) & (key <= positions[:, None] + right)).repeat(2, 1, 1)

    def numbered():
        return torch.stack([sum(key >= rng.randrange(keys) for _ in range(3)) for _ in range(2)])

    if rng.random() < 0.4:
        images = numbered()
        shown = (images[:, positions, None] == images[:, None]) & (images[:, None] % 2 == 1)
        shown |= key == positions[:, None]
        seen |= shown
        parts[2] = torch.stack((key.where(shown, keys).amin(-1), key.where(shown, 0).amax(-1) + 1))
    if rng.random() < 0.7:
        spans = [sorted(rng.choice([edge, rng.randrange(keys)]) for edge in (0, keys)) for _ in range(2)]
        parts[0] = torch.stack([(key >= start) & (key < stop) for start, stop in spans])
        parts[0][0, rng.choices(range(keys), k=rng.choice([0, 0, 1, 9]))] = False
        seen &= parts[0][:, None]
    if rng.random() < 0.5:
        parts[1] = rng.choice([numbered() * 2**32, numbered() - 2, numbered() % 2])
        seen &= parts[1][:, positions, None] == parts[1][:, None]
    return [positions, *parts], seen[:, None]


@pytest.mark.parametrize("seed", range(30))
def test_random_masks(device, routes, waits, small_tiles, seed):
    rng = random.Random(seed)
    window, softcap, heads, sizes = random_options(rng)
    keys = rng.randrange(LONGEST // 2, LONGEST)
    queries = rng.choice([1, 4, keys // 2, keys, keys])
    parts, seen = random_mask(rng, window, queries, keys)
    masking = TensorMasking(Mask(window, *(x if x is None else x.to(device) for x in parts)), keys)

    def ours(q, k, v, sinks=None):
        return runner.run("direct", AttentionCall(q, k, v, 0.3, softcap=softcap or 0.0), masking, sinks)

    def formula(q, k, v, sinks=None):
        return formulas.attend(q, k, v, seen, sinks=sinks, scale=0.3, softcap=softcap)

    check(
        ours,
        formula,
        Case(queries, keys, heads, sizes, sinks=seed % 3 == 0).inputs(device, rng.choice(DTYPES)),
    )
    assert (routes.calls("attention"), waits) == ({"triton": 1}, [])


def tile_sets():
    """A GPU runs every tile of every AMD GPU. The interpreter runs the defaults of Instinct and Radeon."""
    names = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201") if ON_GPU else ("gfx942", "gfx1100")
    found = {}
    for name, size in itertools.product(names, TILED_HEADS):
        choices = triton_tiles.candidates(triton_runtime.Target(name, 64 if "gfx9" in name else 32, 48), size)
        for number in range(max(map(len, choices.values())) if ON_GPU else 1):
            # The options of AMD's compiler mean nothing to the others.
            tiles = {kernel: each[number % len(each)] for kernel, each in choices.items()}
            tiles = {kernel: Tile(*tile[:5], width=tile.width) for kernel, tile in tiles.items()}
            found.setdefault((size, *tiles.items()), pytest.param(size, tiles, id=f"{name}-{size}-{number}"))
    return list(found.values())


@pytest.mark.parametrize(("size", "tiles"), tile_sets())
def test_the_tiles_of_amd(device, monkeypatch, routes, fresh_backends, size, tiles):
    monkeypatch.setattr(triton_tiles, "chosen", lambda *_: tiles)
    monkeypatch.setattr(triton_runtime, "target", lambda _: triton_runtime.Target("gfx942", 64, 48))
    length = 600 if ON_GPU else 20
    for queries in (length, 1):
        case = Case((0, queries), (0, length), (2, 1), (size, size), options={"causal": True})
        check(case.ours, case.formula, case.inputs(device, DTYPES[-1]))
    assert routes.calls("attention") == {"triton": 2}


def test_a_plans_tiles_replace_those_of_their_kernel_and_heads(device):
    target, tile = triton_runtime.target(device), Tile(16, 16, 16, 4, 1, width=16)
    planned = (("key gradient 64", tile), ("forward 128", tile))
    assert {name for name, _ in planned} <= set(OP.tiled_kernels["triton"])
    assert triton_tiles.chosen(planned, target, 40) == {
        **triton_tiles.chosen((), target, 40),
        "key gradient": tile,
    }
    # A tile that sums only some of the channels cannot serve keys and values of different widths at once.
    case, backend = CASES["narrow-values"], registry.backend("attention", "triton", planned)
    inputs = case.inputs(device, torch.float16)
    whole = AttentionCall(*inputs, 48**-0.5, CAUSAL)
    bound = runner.bind(backend, whole, cu_seqlens.masking_of(whole, None, None, False).cut())
    check(lambda *tensors: bound(*tensors, None, None, None), case.formula, inputs)


def test_no_plan_gives_amd_a_second_stage():
    planned = (("forward 64", Tile(64, 32, 64, 4, 2)),)
    tiles = triton_tiles.chosen(planned, triton_runtime.Target("gfx942", 64, 304), 64)
    assert tiles["forward"] == Tile(64, 32, 64, 4, 1)


@pytest.mark.parametrize("sink", [-torch.inf, -1e30, 1e30, torch.inf])
def test_a_sink_may_be_switched_off_or_take_all(device, sink):
    case = CASES["tall-sinks"]
    *inputs, sinks = case.inputs(device, torch.float16)
    out, *gradients = results_and_gradients(case.ours, [*inputs, sinks.float().fill_(sink)])
    without = case._replace(sinks=False).ours(*inputs)
    assert torch.equal(out, without * (sink < 0))
    assert all(x.isfinite().all() for x in gradients)
    assert not gradients[-1].any()


def test_padding_that_holds_nan_is_never_read(device, small_tiles):
    q, k, v = Case(50, 50).inputs(device, torch.float16)
    key = torch.arange(50, device=device)
    keep = torch.stack([(key > 20) & (key != 33), key < 41])
    masking = TensorMasking(Mask(CAUSAL, key, keep), 50)

    def attend(q, k, v):
        return runner.run("direct", AttentionCall(q, k, v, 0.3), masking)

    spoilt = [x.masked_fill(~keep[..., None, None], torch.nan) for x in (k, v)]
    results = zip(
        results_and_gradients(attend, [q, *spoilt]), results_and_gradients(attend, [q, k, v]), strict=True
    )
    assert all(torch.equal(*pair) for pair in results)


@pytest.mark.parametrize("queries", [(0, 9, 20, 50), (0, 1, 2, 3)])
def test_an_infinity_stays_in_its_sequence(device, small_tiles, queries):
    case = Case(queries, (0, 9, 20, 50), options={"causal": True})
    inputs = case.inputs(device, torch.float16)
    clean = results_and_gradients(case.ours, inputs)
    for x, bounds in zip(inputs, (queries, case.keys, case.keys), strict=True):
        x[bounds[1]] = torch.inf
    spoilt = results_and_gradients(case.ours, inputs)
    for ours, wanted, bounds in zip(spoilt, clean, (queries, queries, case.keys, case.keys), strict=True):
        assert torch.equal(ours[: bounds[1]], wanted[: bounds[1]])
        assert torch.equal(ours[bounds[2] :], wanted[bounds[2] :])
        assert not ours[bounds[1]].isfinite().all()


@pytest.mark.parametrize("softcap", [1e-46, 3.4e38])
def test_a_soft_cap_at_the_edge_of_fp32(device, softcap):
    case = Case(9, 9, options={"softcap": softcap})
    inputs = case.inputs(device, torch.float16)
    exact = results_and_gradients(case.formula, inputs, torch.float64)
    assert_near(results_and_gradients(case.ours, inputs), exact, 2 * torch.finfo(torch.float16).eps)


def test_a_known_call_keeps_its_schedule_alive(device):
    """It is found by the schedule's id, which a later schedule could otherwise get."""
    case = CASES["packed-causal"]
    for _ in range(2):
        uncut_schedule.cache_clear()
        case.ours(*case.inputs(device, torch.float16))
    assert [id(entry[-1]) for _, entry in runner._known.values()] == [number for number, _ in runner._known]
    assert len(runner._known) == 2


@pytest.mark.parametrize("bounds", [[1, 4, 9], [0, 4, 8], [0, 4, 99], [0, 12, 9], [0, -(2**31), 9]])
def test_wrong_bounds_on_a_gpu_give_nan_and_no_stray_access(device, monkeypatch, bounds):
    if not ON_GPU:
        monkeypatch.setattr(cu_seqlens, "_checked", lambda *_: ())
    x = torch.randn(9, 2, 16, device=device, dtype=torch.float16)
    assert rocm_accel.attention(x, x, x, cu_seqlens_q=torch.tensor(bounds, device=device)).isnan().all()


@pytest.mark.parametrize("name", ["tall-window-top-left", "packed-unequal-band", "packed-causal"])
def test_one_launch_serves_what_others_take_in_several(device, monkeypatch, name):
    spy = mock.Mock(wraps=triton_backend._forward)
    monkeypatch.setattr(triton_backend, "_forward", spy)
    inputs = CASES[name].inputs(device, torch.float16)
    CASES[name].ours(*inputs)
    launched = [call.args[-1].query.shape for call in spy.call_args_list]
    assert launched == [inputs[0].shape]


def test_a_second_derivative_takes_the_mask_with_it(device):
    case = CASES["packed-unequal-window"]._replace(sinks=True)

    def curvature(attend):
        def gradients(*inputs):
            inputs = [x.requires_grad_() for x in inputs]
            return torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)

        return gradients

    check(curvature(case.ours), curvature(case.formula), case.inputs(device, torch.float16))


@needs_gpu
def test_every_run_gives_the_same_bits(device):
    case = Case(2000, 2000, (8, 1), (64, 64), sinks=True, options={"causal": True})
    inputs = case.inputs(device, torch.bfloat16)
    first, *others = (results_and_gradients(case.ours, inputs) for _ in range(4))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@needs_gpu
@pytest.mark.parametrize("queries", [(0, 300, 900), (0, 1, 2)])
def test_a_captured_graph_follows_new_lengths_and_nothing_waits(device, routes, queries):
    case = Case(queries, (0, 300, 900), options={"causal": True})
    inputs = [x.requires_grad_() for x in case.inputs(device, torch.float16)]
    bounds = [torch.tensor(x, device=device) for x in (queries, case.keys)]
    grad = torch.randn_like(inputs[0])

    def step():
        out = rocm_accel.attention(*inputs, causal=True, cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1])
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    bounds[1][1] = 700
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fresh = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(*pair) for pair in zip(replayed, fresh, strict=True))
    case = case._replace(keys=(0, 700, 900))
    assert_as_accurate(fresh[:1], [case.formula(*inputs)], [case.formula(*(x.double() for x in inputs))])
    assert routes.calls("attention") == {"triton": 3}


@needs_gpu
def test_offsets_past_two_to_the_31(device):
    memory = torch.empty(2200, 2**20, device=device, dtype=torch.float16)
    inputs = [x.normal_() for x in memory[None, :, :192].unflatten(-1, (3, 1, 64)).unbind(2)]
    check(Case(options={"causal": True}).ours, Case(options={"causal": True}).formula, inputs)
