"""The steps of one call of ``generate``: which are the host's, when a graph is captured, and which replay."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.decode import cache, obstacles
from rocm_accel.adapters.transformers.decode.replayer import Capture, NoGraphs, Replayer
from rocm_accel.adapters.transformers.decode.step_call import StepCall
from rocm_accel.ops.decode import shelf
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.ops.decode.turns import turns
from rocm_accel.reporting.reasons import Code, Reason, no_gain
from rocm_accel.routing import router
from rocm_accel.routing.router import Route
from rocm_accel.system.errors import is_out_of_memory, summary

#: A capture costs about this many of the host's steps. A call first runs as many, and must have as many left.
CAPTURE_STEPS = 8
_MOST_FORMS = 3
_NO_GRAPH = no_gain("steps before a capture run as usual, and a short call makes no capture")
_NO_MEMORY = no_gain("there was too little GPU memory for a graph")
#: These models and forms have had a call that ended too soon for a capture. For a second one, it pays.
_ended_too_soon = router.RouteCache(64)


class Steps:
    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        """``arguments`` are those of the sampling loop."""
        config = arguments["generation_config"]
        self._model, self._arguments, self._replayer = model, arguments, Replayer(model)
        self._steps_left = (config.max_length or 0) - arguments["input_ids"].shape[1] - 1
        self._has_counted = False
        #: Once this is set, the call's remaining steps are the host's.
        self._why_not: Reason | Route | None = router.why_unrouted(self._replayer.device)
        #: This many steps in a row have had the same form. A capture waits for more than ``_patience``.
        self._alike, self._patience = 0, CAPTURE_STEPS
        self._forms: list[Hashable] = []
        self._was_too_short = False
        # transformers 4.57 runs the prompt in the loop too.
        self._awaits_prompt = not (hasattr(model, "_prefill") or config.prefill_chunk_size)

    def run(self, inputs: dict[str, Any], is_enabled: bool) -> Any:
        turns.give_way()
        if self._awaits_prompt or not is_enabled:
            self._awaits_prompt = False
            self._replayer.release(keep=False)
            return self._model(**inputs)
        self._steps_left -= 1
        capture = None
        if not self._why_not:
            with self._giving_up():
                if (output := self._replay(call := self._read(inputs))) is not None:
                    self._has_counted = True
                    return output
                capture = self._replayer.prepare_capture(call) if self._is_due() else None
        output = self._model.__call__(**inputs)
        if capture:
            with self._giving_up():
                self._capture(capture, output)
        self._count_as_hosts()
        return output

    def finish(self) -> None:
        self._replayer.release()
        if self._was_too_short:
            _ended_too_soon.keep((id(self._model), self._forms[-1]), True)
        if not self._has_counted and self._steps_left > 0:
            # transformers runs the steps on a static cache through its compiled function, and not through us.
            with self._giving_up():
                for value in self._arguments.values():
                    if hasattr(value, "is_compileable"):
                        cache.check_kind(value)
            if self._why_not:
                self._count_as_hosts()

    def _read(self, inputs: dict[str, Any]) -> StepCall:
        if not self._forms:
            self._replayer.route(vetted=False)
            obstacles.check_loop(self._model, self._arguments)
        call = StepCall.of(inputs)
        if call.form not in self._forms[-1:]:
            cache.check_kind(call.cache)
            self._forms.append(call.form)
            self._alike = 0
            if len(self._forms) > _MOST_FORMS:
                raise NotReplayed("the shapes or options of its step keep changing")
        self._alike += 1
        return call

    def _replay(self, call: StepCall) -> Any:
        replayer = self._replayer
        if not replayer.serves(call):
            replayer.release()
            is_waiting = self._patience > CAPTURE_STEPS and self._alike <= self._patience
            if is_waiting or not replayer.reuse(call):
                return None
        if (output := replayer.replay(call)) is None:
            # What has changed once may change at every step.
            self._wait_longer()
        return output

    def _is_due(self) -> bool:
        if self._alike <= self._patience:
            return False
        self._was_too_short |= self._steps_left < CAPTURE_STEPS
        return self._steps_left >= CAPTURE_STEPS or (id(self._model), self._forms[-1]) in _ended_too_soon

    def _capture(self, capture: Capture, output: Any) -> None:
        with turns.alone() as is_alone:
            # Nothing can be compared with NaN.
            if is_alone and not output.logits.isnan().any():
                self._replayer.capture(capture, output)
            else:
                self._wait_longer()

    def _wait_longer(self) -> None:
        self._alike, self._patience = 0, 2 * self._patience

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        """Whatever goes wrong in the block, the host's cache is right, and the host runs the other steps."""
        try:
            yield
        except BaseException as error:
            self._replayer.release(keep=False)
            if not isinstance(error, Exception):
                raise
            # From Python 3.12 this frame is in a cycle with the error, which would hold on to GPU memory.
            error.__traceback__ = error.__context__ = None
            self._why_not = self._why_not or self._cause_of(error)
            if self._why_not is _NO_MEMORY:
                shelf.clear()

    def _cause_of(self, error: Exception) -> Reason | Route:
        if isinstance(error, NoGraphs):
            return error.args[0]
        if is_out_of_memory(error):
            return _NO_MEMORY
        text, *remedy = (
            error.args if isinstance(error, NotReplayed) else [f"checking it raised {summary(error)}"]
        )
        return Reason(Code.NO_GAIN, f"{type(self._model).__name__}: {text}", *remedy)

    def _count_as_hosts(self) -> None:
        self._has_counted = True
        if isinstance(self._why_not, Route):
            self._why_not.count()
        else:
            router.leave(HOST, "decode", self._why_not or _NO_GRAPH)
