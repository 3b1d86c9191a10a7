"""Recognising RoPE functions by what they do."""

import functools
import importlib
import inspect
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.models.llama import modeling_llama

import rocm_accel
from tests.support import Routes, assert_near, results_and_gradients, run_python


def arguments(head_dim=16, columns=16, rows=2, dtype=torch.float32, table_dtype=None):
    q, k = (torch.randn(2, 7, heads, head_dim, dtype=dtype).transpose(1, 2) for heads in (6, 3))
    return q, k, *torch.randn(2, rows, 7, columns, dtype=table_dtype or dtype)


def all_functions():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if path.name.startswith(("modeling_tf_", "modeling_flax_")):
            continue
        names = [
            line[4:].partition("(")[0]
            for line in path.read_text(encoding="utf-8").splitlines()
            if line.startswith("def apply_rotary_pos_emb")
        ]
        for name in names:
            yield f"transformers.models.{path.parent.name}.{path.stem}", name


def calls_that_work(function):
    """Keyword arguments that the stock function accepts, with its results."""
    names = list(inspect.signature(getattr(function, "forward", function)).parameters)
    if not {"cos", "sin"} <= set(names):
        return
    tensor_names = names[: min(names.index("cos"), names.index("sin"))]
    layouts = ((2, 6, 7, 24), (2, 7)), ((2, 7, 6, 24), (2, 7)), ((7, 6, 24), (7,)), ((2, 6, 7, 24), (7,))
    for (shape, rows), columns in product(layouts, (24, 12, 6)):
        call = {name: torch.randn(shape) for name in tensor_names}
        call |= {name: torch.randn(*rows, columns) for name in ("cos", "sin")}
        try:
            expected = function(**call)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        yield call, expected


def census():
    """No function may change its result, and nearly all must be routed."""
    functions, recognised = list(all_functions()), set()
    stock = []
    for module_name, name in functions:
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            continue
        stock += [(module, name, *call) for call in calls_that_work(getattr(module, name))]

    rocm_accel.enable(anywhere=True, rope="torch")
    for module, name, call, expected in stock:
        routes = Routes()
        torch.testing.assert_close(getattr(module, name)(**call), expected, msg=f"{module.__name__}.{name}")
        if routes.backends("rope") == {"torch"}:
            recognised.add((module.__name__, name))
    summary = f"{len(recognised)} of {len(functions)}; not recognised: {sorted(set(functions) - recognised)}"
    print(summary)
    if Version(transformers.__version__).release[:2] == (5, 27):
        assert (len(functions), len(recognised)) == (249, 247), summary
    assert len(recognised) >= 0.85 * len(functions), summary


def test_census():
    """In its own process, or every later ``enable()`` would patch the hundreds of models that it imports."""
    result = run_python(f"""
        import gc, warnings
        gc.set_threshold(50_000)
        from {__name__} import census, torch
        warnings.filterwarnings("error", "rocm_accel")
        torch.manual_seed(0)
        census()
    """)
    print(result.stdout)


@pytest.mark.parametrize(
    ("model", "name", "columns"),
    [
        ("llama", "apply_rotary_pos_emb", 16),
        ("phi3", "apply_rotary_pos_emb", 4),
        ("gpt_oss", "apply_rotary_pos_emb", 8),
        ("cohere", "apply_rotary_pos_emb", 16),
        ("glm4", "apply_rotary_pos_emb", 8),
        ("deepseek_v3", "apply_rotary_pos_emb_interleave", 16),
        ("nanochat", "apply_rotary_pos_emb", 16),
        ("deepseek_v4", "apply_rotary_pos_emb", 8),
    ],
)
def test_our_kernel_serves_each_family(device, routes, model, name, columns):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    inputs = [x.to(device) for x in arguments(columns=columns)[model == "deepseek_v4" :]]
    # The tables are leaves too, so their gradients are compared as well.
    stock = results_and_gradients(getattr(module, name), inputs)
    rocm_accel.enable(anywhere=True)
    ours = results_and_gradients(getattr(module, name), inputs)
    assert_near(ours, stock, 1e-6)
    assert ours[0].is_contiguous() == stock[0].is_contiguous()
    assert routes.calls("rope") == {"triton": 1}


@pytest.mark.parametrize(("model", "result"), [("llama", torch.float32), ("olmo", torch.float16)])
def test_the_result_has_the_host_s_dtype(device, routes, model, result):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    q, k, cos, sin = (x.to(device) for x in arguments(dtype=torch.float16, table_dtype=torch.float32))
    stock = results_and_gradients(lambda q, k: module.apply_rotary_pos_emb(q, k, cos, sin), (q, k))
    rocm_accel.enable(anywhere=True)
    ours = results_and_gradients(lambda q, k: module.apply_rotary_pos_emb(q, k, cos, sin), (q, k))
    assert [x.dtype for x in ours] == [x.dtype for x in stock] == [result] * 2 + [torch.float16] * 2
    assert_near(ours, stock, 2**-9)
    assert routes.calls("rope") == {"triton": 1}


def test_the_layout_follows_each_call(routes):
    # As many heads as tokens, so that shapes alone cannot tell the layouts apart.
    q, k, cos, sin = *torch.randn(2, 2, 5, 5, 8), *torch.randn(2, 2, 5, 8)
    stock = [modeling_llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=axis) for axis in (1, 2)]
    rocm_accel.enable(anywhere=True, rope="torch")
    for axis, expected in zip((1, 2), stock, strict=True):
        assert_near(modeling_llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=axis), expected, 1e-6)
    assert routes.calls("rope") == {"torch": 2}


def test_llama_s_name_on_another_formula_is_left_alone(routes, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", functools.partial(torch.flip, dims=[-1]))
    inputs = arguments()
    stock = modeling_llama.apply_rotary_pos_emb(*inputs)
    rocm_accel.enable(anywhere=True)
    assert all(map(torch.equal, modeling_llama.apply_rotary_pos_emb(*inputs), stock))
    assert routes.reasons("rope") == "modeling_llama.apply_rotary_pos_emb is not a rotation that we know"


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, cos, sin: (q, k, cos[:, :1], sin[:, :1]),
        lambda q, k, cos, sin: (q, k[:1], cos, sin),
        lambda q, k, cos, sin: (q, k.double(), cos, sin),
        lambda q, k, cos, sin: (q[:0], k[:0], cos[:1], sin[:1]),
        lambda *inputs: (
            [x.as_subclass(type("Tagged", (torch.Tensor,), {})) for x in inputs[:1]] + list(inputs[1:])
        ),
    ],
)
def test_calls_unlike_the_probe_stay_with_the_host(routes, change):
    inputs = change(*arguments())
    stock = modeling_llama.apply_rotary_pos_emb(*inputs)
    rocm_accel.enable(anywhere=True)
    assert all(map(torch.equal, modeling_llama.apply_rotary_pos_emb(*inputs), stock))
    assert routes.calls("rope") == {"host": 1}
