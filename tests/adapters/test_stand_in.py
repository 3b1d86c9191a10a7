"""A stand-in beside the tensor that it stands for."""

import copy
import functools
import io
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.functional import linear

from rocm_accel.adapters.stand_in import Recipe, StandIn
from tests.tensor_uses import differences


def leaves():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((4, 3), (4, 3))]


def deferred(x, weight, dtype=torch.float32, kind=StandIn):
    recipe = Recipe(functools.partial(linear, x, weight), x.device)
    return kind.from_recipe(recipe, (len(x), len(weight)), dtype, x.device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_public_method_and_attribute(mode):
    with mode():
        assert differences(lambda: deferred(*leaves()), lambda: linear(*leaves())) == []


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


@pytest.mark.parametrize("use", [torch.sin, Square.apply])
def test_gradients_reach_what_was_added_in_place(use):
    def run(make):
        y, bias = make(*leaves()), torch.ones(4, requires_grad=True)
        y += bias
        out = use(y)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)))
        return out, bias.grad

    torch.testing.assert_close(run(deferred), run(linear))


def test_it_is_computed_under_the_modes_of_its_creation():
    with torch.autocast("cpu"):
        low, expected = deferred(*leaves(), torch.bfloat16), linear(*leaves())
    assert torch.equal(low, expected)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        *(copy.copy, copy.deepcopy, saved_and_loaded, torch.from_dlpack, np.from_dlpack, np.asarray),
        *(torch.as_tensor, torch.asarray, Tensor, lambda x: pickle.loads(pickle.dumps(x))),
        lambda x: torch.empty(0).set_(x),
        lambda x: torch.ones(4, 4).copy_(x),
    ],
)
def test_functions_that_take_its_memory(read):
    with torch.no_grad():
        result, expected = read(deferred(*leaves())), read(linear(*leaves()))
    assert result.tolist() == expected.tolist()


def test_c_code_that_takes_its_memory_unasked_gets_an_error():
    with torch.no_grad(), pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(deferred(*leaves()))


class Negatable(StandIn):
    def understand(self, func, args, kwargs):
        if func is not Tensor.neg:
            return NotImplemented
        x, weight = self.recipe.compute.args
        return deferred(-x, weight, kind=Negatable)


def test_a_subclass_understands_more_until_the_values_may_have_changed():
    y = deferred(*leaves(), kind=Negatable)
    negated = y.neg()
    assert not y.is_materialized
    assert not negated.is_materialized
    y.detach().numpy()[:] = 1
    assert torch.equal(negated, -linear(*leaves()))
    assert torch.equal(y.neg(), -torch.ones(4, 4))


def test_the_compiler_s_guards_can_ask_about_its_layout():
    """They do so outside any trace, where a traced stand-in could not be computed."""
    stand_in = deferred(torch.ones(2, 1), torch.ones(3, 1))
    assert (stand_in.size(), stand_in.stride(), stand_in.storage_offset()) == ((2, 3), (3, 1), 0)
    assert not stand_in.is_materialized
