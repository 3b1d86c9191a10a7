"""Each way to redefine a function or a module is noticed."""

import functools
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from rocm_accel.adapters.probing import definitions

Definition = functools.partial(definitions.Definition, ["host"])

HOST = """
import torch, types
from torch import nn
import torch.nn.functional as F

SCALE, OPTIONS, SETTINGS = 2, {"power": 2}, types.SimpleNamespace(shift=0)

def inner(x, sign=1, *, gain=1):
    return torch.cat([x * sign * gain * SCALE for _ in range(len(x))])

def make(offset):
    def outer(x):
        return inner(x).unsqueeze(0).split(1)[0] ** OPTIONS["power"] + offset + SETTINGS.shift
    return outer

outer = make(1)

class Block(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(2)), 1e-6
        self.act, self.projection = nn.SiLU(), nn.Linear(2, 2)

    def _norm(self, x):
        return x * torch.rsqrt(x + self.eps) * self.gain

    def forward(self, x):
        return self.projection(self.act(self._norm(x))) * self.weight

class Stateless(nn.Module):
    def forward(self, x):
        return x
"""


@pytest.fixture
def host():
    module = types.ModuleType("host.modeling")
    exec(HOST, vars(module))
    return module


def patch(*args, **kwargs):
    """Belongs to another package than the host."""


FUNCTION_CHANGES = {
    "code": lambda h, m: m.setattr(h.inner, "__code__", patch.__code__),
    "helper": lambda h, m: m.setattr(h, "inner", patch),
    "deleted helper": lambda h, m: m.delattr(h, "inner"),
    "default": lambda h, m: m.setattr(h.inner, "__defaults__", (-1,)),
    "keyword default": lambda h, m: m.setitem(h.inner.__kwdefaults__, "gain", 2),
    "closure": lambda h, m: m.setattr(h.outer.__closure__[0], "cell_contents", 2),
    "constant": lambda h, m: m.setattr(h, "SCALE", 3),
    "item": lambda h, m: m.setitem(h.OPTIONS, "power", torch.ones(2)),
    "attribute": lambda h, m: m.setattr(h.SETTINGS, "shift", 1),
    "shadowed builtin": lambda h, m: m.setattr(h, "len", patch, raising=False),
    "imported module": lambda h, m: m.setattr(h, "torch", types),
    "torch function": lambda h, m: m.setattr(torch, "cat", patch),
    "inherited tensor method": lambda h, m: m.setattr(torch.Tensor, "unsqueeze", patch),
    "tensor method": lambda h, m: m.setattr(torch.Tensor, "split", patch),
    "tensor operator": lambda h, m: m.setattr(torch.Tensor, "__mul__", patch),
}


@pytest.mark.parametrize("change", FUNCTION_CHANGES)
def test_a_function_s_redefinition_and_its_undoing(host, change):
    definition = Definition(host.outer)
    assert (definition.holds(), definition.obstacle) == (True, None)
    with pytest.MonkeyPatch.context() as monkeypatch:
        FUNCTION_CHANGES[change](host, monkeypatch)
        assert not definition.holds()
    assert definition.holds()


@pytest.mark.parametrize(
    "disguise",
    [
        lambda f: functools.wraps(f)(lambda x: f(x)),
        lambda f: mock.Mock(wraps=f),
        lambda f: functools.partial(patch, f),
    ],
)
@pytest.mark.parametrize("where", ["helper", "torch", "tensor"])
def test_a_patch_that_came_before_the_probe_is_an_obstacle(host, monkeypatch, disguise, where):
    owner, name = {"helper": (host, "inner"), "torch": (torch, "cat"), "tensor": (torch.Tensor, "unsqueeze")}[
        where
    ]
    monkeypatch.setattr(owner, name, disguise(getattr(owner, name)))
    definition = Definition(host.outer)
    assert "put there" in definition.obstacle
    monkeypatch.undo()
    assert not definition.holds()


def called(block):
    """The caller runs the projection and passes the weight on, and skips all else."""
    return Definition(type(block).forward, block, ignore=["projection"])


def hook(register):
    return lambda block, m: register(block)(patch)


MODULE_CHANGES = {
    "child's class forward": lambda b, m: m.setattr(nn.SiLU, "forward", patch),
    "child's class __call__": lambda b, m: m.setattr(nn.SiLU, "__call__", patch),
    "child's own forward": lambda b, m: m.setattr(b.act, "forward", patch),
    "method": lambda b, m: m.setattr(type(b), "_norm", patch),
    "instance method": lambda b, m: m.setattr(b, "_norm", patch),
    "child's function": lambda b, m: m.setattr(nn.functional, "silu", patch),
    "parametrization": lambda b, m: nn.utils.parametrize.register_parametrization(b, "weight", nn.Tanh()),
    "forward hook": hook(lambda b: b.act.register_forward_hook),
    "forward pre-hook": hook(lambda b: b.act.register_forward_pre_hook),
    "backward hook": hook(lambda b: b.act.register_full_backward_hook),
    "backward pre-hook": hook(lambda b: b.act.register_full_backward_pre_hook),
    "global hook": hook(lambda b: nn.modules.module.register_module_forward_hook),
    "global pre-hook": hook(lambda b: nn.modules.module.register_module_forward_pre_hook),
}


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_a_patched_module_is_noticed_and_is_an_obstacle(host, monkeypatch, change):
    definition = called(block := host.Block())
    assert (definition.holds(), definition.obstacle) == (True, None)
    handle = MODULE_CHANGES[change](block, monkeypatch)
    holds, obstacle = definition.holds(), called(block).obstacle
    if hasattr(handle, "remove"):
        handle.remove()
    assert not holds
    assert obstacle


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "eps", 1.0),
        lambda b: setattr(b, "gain", 2),
        lambda b: setattr(type(b), "gain", 2),
        lambda b: setattr(b, "act", nn.Tanh()),
        lambda b: setattr(b.act, "inplace", True),
        lambda b: setattr(b.act, "__class__", nn.ReLU),
    ],
)
def test_a_changed_attribute_calls_for_a_new_probe(host, change):
    definition = called(block := host.Block())
    change(block)
    assert (definition.holds(), called(block).obstacle) == (False, None)


def test_what_the_caller_still_runs_or_reads_may_change(host):
    definition = called(block := host.Block())
    block.register_forward_hook(patch)
    block.projection, block.weight = nn.Identity(), nn.Parameter(torch.zeros(2))
    block.eval().double()
    assert definition.holds()


class Own(nn.Module):
    def forward(self, x):
        return x


class OwnBackward(torch.autograd.Function):
    forward = backward = staticmethod(patch)


def holding(module, **members):
    for name, value in members.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("make", "obstacle"),
    [
        (lambda h: h.Stateless(), None),
        (lambda h: functools.partial(nn.functional.gelu, approximate="tanh"), None),
        (lambda h: Own(), "Own.forward comes from tests"),
        (lambda h: nn.PReLU(), "PReLU has tensors or layers of its own"),
        (lambda h: nn.Sequential(nn.SiLU()), "Sequential has tensors or layers"),
        (lambda h: holding(h.Stateless(), seen=nn.Buffer(torch.ones(1))), "Stateless has tensors"),
        (lambda h: holding(nn.SiLU(), inplace=torch.ones(1)), "SiLU has tensors"),
        (lambda h: functools.partial(torch.mul, other=torch.ones(1)), "it reads an array"),
        (lambda h: patch, "it calls patch, which tests put there"),
        (lambda h: OwnBackward.apply, "it calls OwnBackward, which tests put there"),
        (lambda h: torch.no_grad()(patch), "it calls patch"),
        (lambda h: functools.lru_cache(patch), "it calls patch"),
        (lambda h: torch.ops.aten.silu, "it calls silu"),
    ],
)
def test_what_we_would_skip_is_known_and_holds_no_tensor(host, make, obstacle):
    block = host.Block()
    del block.act
    block.act = make(host)
    found = called(block).obstacle
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.parametrize(
    "refer",
    [
        lambda b: None,
        lambda b: setattr(b, "_norm", types.MethodType(patch, b)),
        lambda b: setattr(b, "_norm", functools.partial(type(b)._norm, b)),
        lambda b: setattr(b, "_norm", lambda x: b.weight * x),
        lambda b: nn.utils.parametrize.register_parametrization(b, "weight", nn.Tanh()),
    ],
)
def test_it_does_not_keep_its_module_alive(host, refer):
    block, known = host.Block(), weakref.WeakKeyDictionary()
    refer(block)
    known[block] = called(block)
    assert known[block].holds()
    del block
    gc.collect()
    assert not known


def test_the_forward_of_a_base_class_counts(host):
    exec("class Child(Block):\n def forward(self, x): return super().forward(x)", vars(host))
    definition = called(block := host.Child())
    assert (definition.holds(), definition.obstacle) == (True, None)
    host.Block.forward = patch
    assert not definition.holds()
    assert "Block.forward comes from tests" in called(block).obstacle
