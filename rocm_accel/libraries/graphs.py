"""Capturing a HIP or CUDA graph, without harm to the other graphs and threads of the process."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from rocm_accel.system import torch_internals

Result = TypeVar("Result")
#: These act on the whole device, which CUDA and HIP forbid to every thread while one captures.
_DEVICE_WIDE = ((torch.cuda, "synchronize"), (torch.cuda, "empty_cache"), (torch.accelerator, "synchronize"))
#: RCCL's watchdog polls unfinished work every 0.1 s, and a poll during a capture breaks it.
_WATCHDOG_SECONDS = 0.25
#: torch hands out this many streams of one priority, and then the same ones again.
_STREAMS = 32
_COMPILERS_GRAPHS = "torch._inductor.cudagraph_trees"

_capture_lock = threading.RLock()
_spare_streams: list[torch.cuda.Stream] = []
_our_streams: set[torch.cuda.Stream] = set()


def exist_on(device: torch.device) -> bool:
    return device.type == "cuda"


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def free_memory(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


class Graph:
    """Warm it up, capture it, and then replay it.

    Each living graph has a stream to itself. The matrix libraries keep one workspace for each stream, and
    torch frees it with any graph that was captured there (pytorch/pytorch#193402).
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._graph = device, _take_stream(device), torch.cuda.CUDAGraph()
        with torch.inference_mode(False):
            self._squares = [torch.zeros(16, 16, device=device, dtype=torch.float32) for _ in range(2)]
        #: The bytes of its temporaries.
        self.size = 0
        self._frees = self._statistics()["num_device_free"]
        # This also runs at exit, while the runtime is still whole.
        weakref.finalize(self, _release, self._graph, self._stream)

    def warm_up(self, step: Callable[[], Result]) -> Result:
        """hipBLASLt allocates at its first use on a stream, which would abort a capture."""
        with self._on_own_stream():
            self._multiply()
            return step()

    def capture(self, step: Callable[[], Result]) -> Result:
        """The result's tensors get their values from each replay."""
        if torch.version.hip and torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.cuda.synchronize(self._device)
            time.sleep(_WATCHDOG_SECONDS)
        pool, reserved = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved(self._device)
        with _undisturbed(), self._on_own_stream():
            with _spare_generator(self._device):
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = step()
            except BaseException:
                with contextlib.suppress(Exception):
                    self._end_capture(pool)
                raise
            self._end_capture(pool)
        self.size = max(torch.cuda.memory_reserved(self._device) - reserved, 0)
        return result

    def replay(self) -> None:
        self._graph.replay()

    def is_intact(self) -> bool:
        """torch.compile's own graphs free every workspace. A product then allocates ours anew."""
        before = self._statistics()
        with torch.cuda.stream(self._stream):
            self._multiply()
        self._frees = before["num_device_free"]
        return (
            self._statistics()["allocated_bytes"]["all"]["current"]
            == before["allocated_bytes"]["all"]["current"]
        )

    def is_still_intact(self) -> bool:
        """This is quick enough for every step. A freed workspace is harmless until the driver has it."""
        if _COMPILERS_GRAPHS not in sys.modules:
            return True
        return self._statistics()["num_device_free"] == self._frees or self.is_intact()

    def _multiply(self) -> None:
        torch.mm(self._squares[0], self._squares[0], out=self._squares[1])

    def _statistics(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self._device)

    def _end_capture(self, pool: Any) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # Some versions of torch leave the allocator as if the capture went on, and it then frees nothing.
            if end_allocation := torch_internals.find("end_pool_allocation"):
                with contextlib.suppress(RuntimeError):
                    end_allocation(self._device.index, pool)
            raise

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    with _capture_lock:
        for stream in _spare_streams:
            if stream.device == device:
                _spare_streams.remove(stream)
                return stream
        for _ in range(_STREAMS):
            # Few programs use the streams of high priority.
            if (stream := torch.cuda.Stream(device, priority=-1)) not in _our_streams:
                _our_streams.add(stream)
                return stream
    raise torch.OutOfMemoryError("every stream has a graph")


def _release(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    # On ROCm this waits for the whole device.
    with _capture_lock:
        graph.reset()
        _spare_streams.append(stream)


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the generator that is the default when it begins, and for good if it fails."""
    default, spare = torch.cuda.default_generators[device.index], torch.Generator(device)
    spare.seed()
    state = default.graphsafe_get_state()
    default.graphsafe_set_state(spare)
    try:
        yield
    finally:
        default.graphsafe_set_state(state)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Other threads' device-wide calls wait meanwhile, and so does the collector, which may free a graph."""
    with _capture_lock, contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        for owner, name in _DEVICE_WIDE:
            undo.callback(setattr, owner, name, function := getattr(owner, name))
            setattr(owner, name, _after_the_capture(function))
        yield


def _after_the_capture(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        with _capture_lock:
            return function(*args, **kwargs)

    return waiting
