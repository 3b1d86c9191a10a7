"""The graph of a model's step for one stage of its cache, and the checks before its first use."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.transformers.decode.cache import Buffers, LayerForm
from rocm_accel.adapters.transformers.decode.states import States
from rocm_accel.adapters.transformers.decode.step_call import MASK, StepCall
from rocm_accel.libraries.graphs import Graph
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.ops.decode.replayable import OpCheck, checked
from rocm_accel.ops.decode.stages import Stage
from rocm_accel.routing import counts
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.system.errors import is_out_of_memory, summary

#: Both are in units of the step's precision. A replay runs the same kernels, and the host's step runs others.
_REPLAY_TOLERANCE, _HOST_TOLERANCE = 2, 16
#: Some kernels sum in an order that varies, and many layers magnify that.
_LEAST_REPLAY_TOLERANCE, _LEAST_HOST_TOLERANCE = 2e-5, 1e-3
#: Some models mark a forbidden token with the lowest float, which would hide every error.
_LARGEST_LOGIT = 1e3


class UnlikeHost(NotReplayed):
    """Rounding can send a token to another expert, so a later step may well agree."""


class CaptureFailed(NotReplayed):
    """The step ran as usual, and only capturing it raised."""


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """A graph's tensors serve later calls too, which may not be in that mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class StepGraph:
    """It holds nothing of the model, and nothing of a call once that is unloaded."""

    def __init__(self, graph: Graph, call: StepCall, forms: Sequence[LayerForm | None], stage: Stage) -> None:
        self.graph, self.stage = graph, stage
        with _outside_inference_mode():
            self._inputs = {
                name: x.new_zeros((len(x), stage.end) if name in call.growing else x.shape)
                for name, x in call.tensors().items()
            }
            self.buffers = Buffers(forms, stage, call.inputs["input_ids"].device)
            self.states = States(call.cache)
        self._growing = [*call.growing]
        #: Whether it has read a tensor that the next prompt may replace.
        self.serves_one_call = False
        self._output_type: Any = None
        self._outputs: dict[str, Any] = {}
        #: A replay runs no Python, so it counts the calls of the other ops itself.
        self._counts: list[tuple[counts.Counter, int]] = []

    @property
    def size(self) -> int:
        return self.graph.size + self.buffers.size + self.states.size

    def load(self, call: StepCall, length: int) -> None:
        with _outside_inference_mode():
            self.buffers.load(call.cache, length)
        self.states.load(call.cache)
        for name in self._growing:
            self._inputs[name].zero_()

    def replay(self, call: StepCall, position: int) -> None:
        """The host's cache does not show the step until it is accepted."""
        self._feed(call, position)
        self.graph.replay()

    def accept(self, call: StepCall, position: int) -> Any:
        """Gives the model's output, which the next replay does not overwrite."""
        # The host would run the step again if memory ran out here, so its cache changes last.
        fields = {name: _copied(x) for name, x in self._outputs.items()}
        self.states.show()
        self.buffers.show(position + 1)
        for counter, calls in self._counts:
            counter.calls += calls
        return self._output_type(**fields, **{call.cache_name: call.cache})

    def capture(self, model: Any, call: StepCall, position: int, expected: Any, check: OpCheck) -> None:
        """The host has just run this step, and given ``expected``. Its cache has been loaded since.

        Raises ``WrongResult`` if graphs are at fault, and ``NotReplayed`` if the model is.
        """

        def step() -> Any:
            fixed = self.buffers.for_model(call.cache)
            with self.states.lent_to(fixed), counts.paused() as self._counts, checked(check):
                return model(**{**call.inputs, **self._inputs, call.cache_name: fixed})

        with _outside_inference_mode(), self.buffers.keeping(position):
            eager = self._warm_up(
                step, call, position, takes_mask=MASK in inspect.signature(model.forward).parameters
            )
            if _shapes(eager, call) != _shapes(expected, call):
                raise NotReplayed("on a cache of fixed size, its step gives other outputs")
            host_tolerance = max(_HOST_TOLERANCE * check.epsilon, _LEAST_HOST_TOLERANCE)
            if not _errors(eager.logits, expected.logits).mean() <= host_tolerance:
                raise UnlikeHost("on a cache of fixed size, its step gives other logits")
            with _blaming(CaptureFailed, "capturing its step"):
                output = self.graph.capture(step)
            self._output_type = type(output)
            self._outputs = {name: x for name, x in output.items() if name != call.cache_name}
            tolerance = max(_REPLAY_TOLERANCE * check.epsilon, _LEAST_REPLAY_TOLERANCE)
            if not (error := float(_errors(self._replayed(), eager.logits).max())) <= tolerance:
                self.states.fill()
                if not torch.equal(self.graph.warm_up(step).logits, eager.logits):
                    raise UnlikeHost("its step gives other logits each time")
                raise WrongResult(f"a replay is off by {error:.1e}, where {tolerance:.1e} is allowed")
            self._check_states(host_tolerance)
            self._check_masking(position, tolerance)
        self.serves_one_call = check.has_read_watched

    def _warm_up(self, step: Callable[[], Any], call: StepCall, position: int, takes_mask: bool) -> Any:
        self._feed(call, position)
        try:
            with _blaming(NotReplayed, "on a cache of fixed size, its step"):
                return self.graph.warm_up(step)
        except NotReplayed:
            if MASK in self._inputs or not takes_mask:
                raise
        # transformers drops a mask of ones. GPT-2 then looks for padding in its tokens, and OPT makes a mask.
        tokens = self._inputs["input_ids"]
        self._inputs[MASK] = tokens.new_zeros(len(tokens), self.stage.end)
        self._growing.append(MASK)
        return self._warm_up(step, call, position, takes_mask)

    def _check_states(self, tolerance: float) -> None:
        """The logits do not show what a replay leaves for the next step."""
        for own, hosts in self.states.with_hosts():
            if not (_errors(own, hosts).mean() <= tolerance if own.ndim > 1 else torch.equal(own, hosts)):
                raise UnlikeHost("a replay of its step leaves another recurrent state")

    def _check_masking(self, position: int, tolerance: float) -> None:
        """A model may rely on its cache to hold only what it should see, and ours holds more."""
        later = self.buffers.first_position_to_hide(position)
        self.buffers.move_to(later)
        if "cache_position" in self._inputs:
            self._inputs["cache_position"].fill_(later)
        if MASK in self._inputs:
            self._inputs[MASK][:, : later + 1] = 1
        with self.buffers.keeping(later):
            clean = self._replayed()
            with self.buffers.poisoned(later):
                poisoned = self._replayed()
        if MASK in self._inputs:
            self._inputs[MASK].zero_()
        if not _errors(poisoned, clean).max() <= tolerance:
            raise NotReplayed("its attention does not mask the slots of a cache that it should not see")

    def _replayed(self) -> Tensor:
        # A replay that writes nothing must not pass.
        logits = self._outputs["logits"].fill_(torch.nan)
        self.states.fill()
        self.graph.replay()
        return logits.clone()

    def _feed(self, call: StepCall, position: int) -> None:
        for name, fixed in self._inputs.items():
            target = fixed.narrow(1, 0, position + 1) if name in self._growing else fixed
            if (given := call.inputs.get(name)) is None:
                target.fill_(1)
            else:
                target.copy_(given)
        self.buffers.move_to(position)
        self.states.fill()


@contextlib.contextmanager
def _blaming(kind: type[NotReplayed], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, NotReplayed) or is_out_of_memory(error):
            raise
        raise kind(f"{what} raised {summary(error.with_traceback(None))}") from None


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Gives each row's relative error."""
    actual, expected = (
        x.float().flatten(1).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT) for x in (actual, expected)
    )
    return (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)


def _shapes(output: Any, call: StepCall) -> dict[str, Any]:
    def shape_of(value: Any) -> Any:
        if type(value) is tuple:
            return [*map(shape_of, value)]
        if type(value) is not Tensor:
            raise NotReplayed(f"its step returns a {type(value).__name__}")
        return value.shape, value.dtype

    return {name: name == call.cache_name or shape_of(value) for name, value in output.items()}


def _copied(value: Any) -> Any:
    return tuple(map(_copied, value)) if type(value) is tuple else value.clone()
