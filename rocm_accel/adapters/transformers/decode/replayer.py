"""The graph that one call of ``generate`` is using: finding it, capturing it, and giving it back."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.decode import cache, states
from rocm_accel.adapters.transformers.decode.model_state import ModelState
from rocm_accel.adapters.transformers.decode.step_call import StepCall, Switches, switches
from rocm_accel.adapters.transformers.decode.step_graph import CaptureFailed, StepGraph, UnlikeHost
from rocm_accel.libraries import graphs
from rocm_accel.ops.decode import shelf
from rocm_accel.ops.decode.call import DecodeCall, NotReplayed
from rocm_accel.ops.decode.replayable import OpCheck
from rocm_accel.ops.decode.stages import Stage, stage_of
from rocm_accel.registry import HOST_BACKEND
from rocm_accel.reporting.reasons import Code, Reason
from rocm_accel.routing import router, vetting
from rocm_accel.routing.router import Route
from rocm_accel.routing.tolerance import WrongResult

_MOST_TRIES = 3
#: Sampling with top-p needs about this many bytes for each logit.
_SAMPLING_BYTES = 48


class NoGraphs(Exception):
    """Graphs cannot be used on this device. Its argument is the route to the host, which says why."""


class _Key(NamedTuple):
    """All that a graph is made for, other than the state of the model."""

    model: int
    form: Hashable
    switches: Switches
    layers: tuple[cache.LayerForm | None, ...]
    states: Hashable
    stage: Stage


class _InUse(NamedTuple):
    graph: StepGraph
    key: _Key
    fingerprint: Hashable
    route: Route


class Capture(NamedTuple):
    """What was noted before the host ran the step that is to be captured."""

    call: StepCall
    key: _Key
    state: ModelState
    versions: list[int]
    oldest: list[cache.Pair | None]
    states: list[Tensor]

    @property
    def attempt(self) -> Hashable:
        return self.key, hash(self.state.fingerprint)


class Replayer:
    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device
        self._state: ModelState | None = None
        self._in_use: _InUse | None = None
        #: The next step writes its keys here.
        self._position = 0

    def route(self, vetted: bool = True) -> Route:
        calls = (DecodeCall(self.device, self._model.dtype),)
        try:
            route = router.find(HOST, "decode", calls, only=None if vetted else lambda backend: False)
        except router.NoBackend as error:
            # A step that stays with the host still runs on our other ops, so ``strict`` has no cause.
            route = Route(HOST, "decode", HOST_BACKEND, error.reasons)
        if route.backend is None:
            raise NoGraphs(route)
        return route

    def serves(self, call: StepCall) -> bool:
        if self._in_use is None:
            return False
        key, position = self._in_use.key, self._position
        return call.form == key.form and key.stage.serves(position) and call.is_at(position)

    def replay(self, call: StepCall) -> Any:
        """Replays first, and checks while the GPU works. Gives None if the graph was stale."""
        assert self._in_use
        (graph, key, fingerprint, route), position = self._in_use, self._position
        if not graph.graph.is_still_intact():
            self.release(keep=False)
            return None
        graph.replay(call, position)
        if not (
            graph.buffers.is_shown_by(call.cache)
            and graph.states.are_held_by(call.cache)
            and switches(self.device) == key.switches
            and self._current_state().fingerprint is fingerprint
        ):
            self.release()
            return None
        self._position += 1
        route.count()
        return graph.accept(call, position)

    def reuse(self, call: StepCall) -> bool:
        """Takes an earlier call's graph, if one fits. The quick tests come first, for short calls."""
        if not shelf.has(lambda key: (key.model, key.form) == (id(self._model), call.form)):
            return False
        if not shelf.has((key := self._key_for(call)).__eq__):
            return False
        fingerprint, route = self._current_state().fingerprint, self.route()
        if (graph := shelf.take(key, fingerprint)) is None or not graph.graph.is_intact():
            return False
        self._in_use = _InUse(graph, key, fingerprint, route)
        graph.load(call, self._position)
        return True

    def prepare_capture(self, call: StepCall) -> Capture:
        key, state = self._key_for(call), self._current_state()
        earlier = cache.oldest_entries(call.cache), states.copies_of(call.cache)
        capture = Capture(call, key, state, state.versions(), *earlier)
        tries, why = state.code.failures.get(capture.attempt, (0, ()))
        if tries >= _MOST_TRIES:
            raise NotReplayed(*why)
        return capture

    def capture(self, capture: Capture, expected: Any) -> None:
        """Unless it raises, the next step is replayed, or may try another capture."""
        route, failures = self.route(), capture.state.code.failures
        try:
            self._make_graph(capture, expected, route)
        except WrongResult as error:
            router.bar(route, Reason(Code.FAILED, str(error)))
            shelf.clear()
            # This now raises, with the failure among its reasons.
            self.route()
        except NotReplayed as error:
            self.release(keep=False)
            tries = (
                failures.get(capture.attempt, (0,))[0] + 1 if isinstance(error, UnlikeHost) else _MOST_TRIES
            )
            failures.keep(capture.attempt, (tries, error.args))
            if isinstance(error, CaptureFailed):
                vetting.warn_once("decode", route.name, Reason(Code.FAILED, error.args[0]))
            if tries >= _MOST_TRIES:
                raise
        else:
            failures.pop(capture.attempt, None)
            if graphs.free_memory(self.device) < _SAMPLING_BYTES * expected.logits[:, -1].numel():
                raise torch.OutOfMemoryError

    def release(self, keep: bool = True) -> None:
        """The host's cache gets its own memory back, and the graph is kept for later calls if it is small."""
        if self._in_use is None:
            return
        (graph, key, fingerprint, _), self._in_use = self._in_use, None
        graph.states.unload()
        size, is_outdated = (
            graph.size,
            graph.serves_one_call or key.switches.settings != router.settings_token,
        )
        try:
            keep = graph.buffers.unload(keep and not is_outdated and shelf.has_room_for(self.device, size))
        except torch.OutOfMemoryError:
            # The views stay right as long as nobody else gets the buffers.
            return
        if keep and self._state:
            # The first weight's memory goes when the model is moved or cast.
            shelf.put(key, fingerprint, graph, self.device, size, (self._model, self._state.storages[0]))

    def _make_graph(self, capture: Capture, expected: Any, route: Route) -> None:
        (call, key, state, versions, oldest, earlier_states), position = capture, self._position
        # The step is about to run several times more.
        if not state.holds() or state.versions() != versions:
            raise UnlikeHost("its step changes the model's own attributes or buffers")
        if self._forms_of(call, position + 1) != (key.layers, key.states):
            raise NotReplayed("its step changes the form of its cache")
        graph = StepGraph(route.backend.new_graph(self.device), call, key.layers, key.stage)
        self._in_use = _InUse(graph, key, state.fingerprint, route)
        graph.load(call, position + 1)
        graph.buffers.restore(oldest, position)
        with graph.states.filled_from(earlier_states):
            graph.capture(self._model, call, position, expected, OpCheck(self.device, state.loose_addresses))
        graph.buffers.count_own_users()
        shelf.count_capture(self.device, graph.graph.size)
        self._position += 1

    def _key_for(self, call: StepCall) -> _Key:
        length = cache.length_of(call.cache)
        self._position = position = call.position() if length is None else length
        call.check(self.device, position)
        forms = self._forms_of(call, position)
        stage = stage_of(position, len(call.inputs["input_ids"]))
        return _Key(id(self._model), call.form, switches(self.device), *forms, stage)

    def _forms_of(self, call: StepCall, length: int) -> tuple[tuple[cache.LayerForm | None, ...], Hashable]:
        return cache.forms_of(call.cache, length, self.device), states.form_of(call.cache, self.device)

    def _current_state(self) -> ModelState:
        if not (self._state and self._state.holds()):
            earlier, self._state = self._state, ModelState(self._model, self.device)
            if earlier and earlier.is_like(self._state):
                # A replay compares fingerprints by identity.
                self._state.fingerprint = earlier.fingerprint
        return self._state
