"""The steps of one call of ``generate``: which are the host's, when a graph is captured, and which replay."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.decode import cache, obstacles
from rocm_accel.adapters.transformers.decode.model_state import ModelState
from rocm_accel.adapters.transformers.decode.step_call import StepCall, Switches, switches
from rocm_accel.adapters.transformers.decode.step_graph import CaptureFailed, StepGraph, UnlikeHost
from rocm_accel.libraries import graphs
from rocm_accel.ops.decode import shelf
from rocm_accel.ops.decode.call import DecodeCall, NotReplayed
from rocm_accel.ops.decode.stages import Stage, stage_of
from rocm_accel.ops.decode.turns import turns
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.reporting.reasons import Code, Reason, no_gain
from rocm_accel.routing import router, vetting
from rocm_accel.routing.router import Route
from rocm_accel.routing.tolerance import WrongResult
from rocm_accel.system.errors import is_out_of_memory, summary

#: A capture costs about this many of the host's steps. A call first runs as many, and must have as many left.
CAPTURE_STEPS = 8
_MOST_TRIES = 3
#: Sampling with top-p needs about this many copies of the logits in fp32.
_SAMPLING_BYTES = 12 * 4
_NO_GRAPH = no_gain("steps before a capture run as usual, and a short call makes no capture")
_NO_MEMORY = no_gain("there was too little GPU memory for a graph")


class _Key(NamedTuple):
    """All that a graph is made for, other than the state of the model."""

    model: int
    form: Hashable
    switches: Switches
    layers: tuple[cache.LayerForm | None, ...]
    stage: Stage


class _InUse(NamedTuple):
    graph: StepGraph
    key: _Key
    fingerprint: Hashable
    route: Route


class Steps:
    def __init__(self, model: Any, tokens: Tensor, arguments: dict[str, Any]) -> None:
        self._model, self._arguments, self._device = model, arguments, model.device
        self._steps_left = (arguments["generation_config"].max_length or 0) - tokens.shape[1] - 1
        self._has_counted = False
        #: Once this is set, it counts the call's remaining steps as the host's.
        self._why_not: Reason | Route | None = router.why_unrouted(self._device)
        self._state: ModelState | None = None
        self._in_use: _InUse | None = None
        self._position = 0
        #: This many steps in a row have had the same form. A capture waits until there are ``_patience``.
        self._form: Hashable = None
        self._alike, self._patience, self._forms_seen = 0, CAPTURE_STEPS, 0
        # transformers 4.57 runs the prompt in the loop too.
        self._awaits_prompt = not (
            hasattr(model, "_prefill") or arguments["generation_config"].prefill_chunk_size
        )

    def run(self, inputs: dict[str, Any]) -> Any:
        turns.give_way()
        if self._awaits_prompt:
            self._awaits_prompt = False
            return self._model(**inputs)
        self._steps_left -= 1
        capture = None
        if not self._why_not:
            with self._giving_up():
                if not self._has_counted:
                    self._route(vetted=False)
                    obstacles.check_loop(self._model, self._arguments)
                self._note_form(call := StepCall.of(inputs))
                if self._in_use and (output := self._replay(call)) is not None:
                    return output
                if key := self._key_for(call):
                    if self._reuse(call, key) and (output := self._replay(call)) is not None:
                        return output
                    capture = self._prepare_capture(call, key)
        output = self._model.__call__(**inputs)
        if capture:
            with self._giving_up():
                self._capture(call, output, *capture)
        self._count_as_hosts()
        return output

    def finish(self) -> None:
        self._release()
        if not self._has_counted and self._steps_left > 0:
            # transformers runs the steps on a static cache through its compiled function, and not through us.
            with self._giving_up():
                for value in self._arguments.values():
                    if hasattr(value, "is_compileable"):
                        cache.check_kind(value)
            if self._why_not:
                self._count_as_hosts()

    def _note_form(self, call: StepCall) -> None:
        if call.form != self._form:
            self._form, self._alike, self._forms_seen = call.form, 0, self._forms_seen + 1
            if self._forms_seen > _MOST_TRIES:
                raise NotReplayed("the shapes or options of its step keep changing")
        self._alike += 1

    def _replay(self, call: StepCall) -> Any:
        """Replays first, and checks while the GPU works. Gives None, and frees the graph, if it was stale."""
        assert self._in_use
        (graph, key, fingerprint, route), position = self._in_use, self._position
        if call.form == key.form and key.stage.serves(position) and call.is_at(position):
            graph.replay(call, position)
            if (
                graph.buffers.is_shown_by(call.cache)
                and switches(self._device) == key.switches
                and self._current_state(call).fingerprint is fingerprint
            ):
                self._position += 1
                self._has_counted = True
                route.count()
                return graph.accept(call, position)
            # What changes once may change at every step.
            self._alike, self._patience = 0, 2 * self._patience
        self._release()
        return None

    def _current_state(self, call: StepCall) -> ModelState:
        if not (self._state and self._state.holds()):
            earlier, self._state = self._state, ModelState(self._model, call.inputs["input_ids"])
            if earlier and earlier.fingerprint == self._state.fingerprint:
                self._state.fingerprint = earlier.fingerprint
        return self._state

    def _key_for(self, call: StepCall) -> _Key | None:
        """Gives None for a step that can plainly neither reuse a graph nor capture one."""
        if not self._has_counted:
            cache.check_kind(call.cache)
        if not (self._is_due() or shelf.has(lambda key: key[:2] == (id(self._model), call.form))):
            return None
        self._position = position = call.cache.get_seq_length()
        call.check(self._device, position)
        layers = cache.forms_of(call.cache, position, self._device)
        stage = stage_of(position, len(call.inputs["input_ids"]))
        return _Key(id(self._model), call.form, switches(self._device), layers, stage)

    def _is_due(self) -> bool:
        return self._alike > self._patience and self._steps_left >= CAPTURE_STEPS

    def _route(self, vetted: bool = True) -> Route:
        calls = (DecodeCall(self._device, self._model.dtype),)
        try:
            route = router.find(HOST, "decode", calls, only=None if vetted else lambda backend: False)
        except router.NoBackend as error:
            # A step that stays with the host still runs on our other ops, so ``strict`` has no cause.
            route = Route(HOST, "decode", HOST_BACKEND, error.reasons)
        if route.backend is None:
            self._why_not = route
            raise NotReplayed
        return route

    def _reuse(self, call: StepCall, key: _Key) -> bool:
        # After a stale replay, only a due step looks again.
        if (self._patience > CAPTURE_STEPS and not self._is_due()) or not shelf.has(key.__eq__):
            return False
        fingerprint, route = self._current_state(call).fingerprint, self._route()
        if (graph := shelf.take(key, fingerprint)) is None or not graph.graph.is_intact():
            return False
        self._in_use = _InUse(graph, key, fingerprint, route)
        graph.load(call, self._position)
        return True

    def _prepare_capture(self, call: StepCall, key: _Key) -> tuple[Any, ...] | None:
        """Notes what the host's step is about to change, if a capture is to follow it."""
        if not self._is_due():
            return None
        state = self._current_state(call)
        tries, why = state.code.failures.get(_attempt(key, state), (0, ()))
        if tries >= _MOST_TRIES:
            raise NotReplayed(*why)
        return key, state, state.versions(), cache.oldest_entries(call.cache)

    def _capture(
        self, call: StepCall, expected: Any, key: _Key, state: ModelState, versions: list[int], oldest: Any
    ) -> None:
        with turns.alone() as is_alone:
            if not is_alone:
                self._alike, self._patience = 0, 2 * self._patience
                return
            route = self._route()
            try:
                # The step is about to run several times more.
                if not state.holds() or state.versions() != versions:
                    raise UnlikeHost("its step changes the model's own attributes or buffers")
                if cache.forms_of(call.cache, self._position + 1, self._device) != key.layers:
                    raise NotReplayed("its step changes the form of its cache")
                graph = StepGraph(route.backend.new_graph(self._device), call, key.layers, key.stage)
                self._in_use = _InUse(graph, key, state.fingerprint, route)
                graph.load(call, self._position + 1)
                graph.capture(self._model, call, self._position, expected, oldest)
            except WrongResult as error:
                router.bar(route, Reason(Code.FAILED, str(error)))
                shelf.clear()
                self._route()
            except NotReplayed as error:
                self._note_failure(error, route, state, _attempt(key, state))
                return
            shelf.count_capture(self._device, graph.graph.size)
        if graphs.free_memory(self._device) < _SAMPLING_BYTES * expected.logits[:, -1].numel():
            raise torch.OutOfMemoryError
        self._position += 1

    def _note_failure(self, error: NotReplayed, route: Route, state: ModelState, attempt: Hashable) -> None:
        self._release(keep=False)
        tries = (
            state.code.failures.get(attempt, (0,))[0] + 1 if isinstance(error, UnlikeHost) else _MOST_TRIES
        )
        state.code.failures.keep(attempt, (tries, error.args))
        if isinstance(error, CaptureFailed):
            vetting.warn_once("decode", route.name, Reason(Code.FAILED, error.args[0]))
        if tries >= _MOST_TRIES:
            raise error

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        """Whatever goes wrong in the block, the host's cache is right, and the host runs the other steps."""
        try:
            yield
        except BaseException as error:
            self._release(keep=False)
            if not isinstance(error, Exception):
                raise
            if is_out_of_memory(error):
                self._why_not = _NO_MEMORY
                shelf.clear()
            elif not self._why_not:
                text, *remedy = (
                    error.args if isinstance(error, NotReplayed) else [f"checking it raised {summary(error)}"]
                )
                self._why_not = Reason(Code.NO_GAIN, f"{type(self._model).__name__}: {text}", *remedy)

    def _release(self, keep: bool = True) -> None:
        """The host's cache gets its own memory back, and the graph is kept for later calls if it is small."""
        if self._in_use is None:
            return
        (graph, key, fingerprint, _), self._in_use = self._in_use, None
        size = graph.size
        keep = (
            keep and shelf.has_room_for(self._device, size) and key.switches.settings == router.settings_token
        )
        try:
            keep = graph.buffers.unload(keep)
        except torch.OutOfMemoryError:
            # The views stay right as long as nobody else gets the buffers.
            return
        if keep and self._state:
            # The first weight's memory goes when the model is moved or cast.
            shelf.put(key, fingerprint, graph, self._device, size, (self._model, self._state.storages[0]))

    def _count_as_hosts(self) -> None:
        self._has_counted = True
        if isinstance(self._why_not, Route):
            self._why_not.count()
        else:
            router.leave(HOST, "decode", self._why_not or _NO_GRAPH)


def _attempt(key: _Key, state: ModelState) -> Hashable:
    return key.form, key.switches, hash(state.fingerprint)
