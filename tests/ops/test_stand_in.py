"""A stand-in beside the tensor that it stands for."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from rocm_accel.ops.stand_in import StandIn
from tests.tensor_uses import differences


def leaves():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in ((4, 3), (4, 3))]


def deferred(x, weight, dtype=torch.float32, kind=StandIn):
    return kind.defer(linear, (x, weight), (len(x), len(weight)), dtype, x.device)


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


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


def edited_then_squared(y):
    y[:, 1] = 0
    y.mul_(3)
    return Square.apply(y)


def read_without_gradients_first(y):
    with torch.inference_mode(), torch.autocast("cpu"):
        y.argmax()
    return y.tanh()


def with_hooks(use):
    def hooked(y):
        y.register_hook(lambda grad: grad * 2)
        y.register_hook(lambda grad: grad * 5).remove()
        y.register_hook(lambda grad: None)
        return use(y)

    return hooked


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.softmax(-1),
        lambda y: torch.cat([y, y]),
        lambda y: torch.add(torch.ones(4), other=y),
        Square.apply,
        Reversed.apply,
        lambda y: Square.apply(y) + y.exp(),
        edited_then_squared,
        read_without_gradients_first,
        with_hooks(torch.sin),
        with_hooks(Square.apply),
        lambda y: checkpoint(torch.sin, y, use_reentrant=False),
        lambda y: checkpoint(torch.sin, y, use_reentrant=True),
        lambda y: torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0],
        torch.compile(lambda y: y.sin() * y.shape[0], backend="aot_eager"),
    ],
)
def test_gradients_reach_the_sources(use):
    def run(make):
        sources = leaves()
        sources[1].register_hook(lambda grad: grad * 7)
        out = use(make(*sources))
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)))
        return out, *(x.grad for x in sources)

    torch.testing.assert_close(run(deferred), run(linear))


def test_it_is_computed_under_the_modes_of_its_creation():
    with torch.autocast("cpu"):
        low, expected = deferred(*leaves(), torch.bfloat16), linear(*leaves())
    with torch.no_grad():
        untracked = deferred(*leaves())
    assert torch.equal(low, expected)
    assert (low.dtype, low.requires_grad) == (torch.bfloat16, True)
    assert not (untracked + 1).requires_grad


def test_editing_a_source_before_the_backward_is_an_error_as_usual():
    x, weight = leaves()
    total = deferred(x, weight).sum()
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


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
        x, weight = self.recipe.sources
        return deferred(-x, weight, kind=Negatable)


def test_a_subclass_understands_more_until_the_values_may_have_changed():
    y = deferred(*leaves(), kind=Negatable)
    negated = y.neg()
    assert not y.is_materialized
    assert not negated.is_materialized
    y.detach().numpy()[:] = 1
    assert torch.equal(negated, -linear(*leaves()))
    assert torch.equal(y.neg(), -torch.ones(4, 4))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "accelerate"])
def test_wrappers_of_a_model_leave_it_uncomputed(wrapper, tmp_path):
    from accelerate.utils import convert_outputs_to_fp32, send_to_device
    from torch.distributed.fsdp import fully_shard
    from transformers.modeling_outputs import CausalLMOutput

    class Model(torch.nn.Linear):
        def forward(self, x):
            return CausalLMOutput(loss=linear(x, self.weight).sum(), logits=deferred(x, self.weight))

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = Model(3, 4, bias=False)
        wrap = {
            "ddp": torch.nn.parallel.DistributedDataParallel,
            "fsdp2": lambda m: fully_shard(m, mesh=torch.distributed.init_device_mesh("cpu", (1,))),
            "accelerate": lambda m: convert_outputs_to_fp32(lambda x: send_to_device(m(x), "cpu")),
        }[wrapper]
        out = wrap(model)(leaves()[0])
        out.loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model.weight.grad is not None
    assert not out.logits.is_materialized


def test_the_compiler_s_guards_can_ask_about_its_layout():
    """They do so outside any trace, where a traced stand-in could not be computed."""
    stand_in = StandIn.defer(lambda: torch.ones(2, 3), (), (2, 3), torch.float32, torch.device("cpu"))
    assert (stand_in.size(), stand_in.stride(), stand_in.storage_offset()) == ((2, 3), (3, 1), 0)
    assert not stand_in.is_materialized
