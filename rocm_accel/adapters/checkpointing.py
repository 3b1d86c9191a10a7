"""Making a checkpoint's recomputation run what its forward ran.

Every checkpoint stores the function that it will call again. While we are enabled, that function is stored
together with the settings in force, and puts them back for as long as it runs. This holds for every op,
and outlasts ``disable()``. A function that was stored without settings dates from before ``enable()``.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rocm_accel.adapters.patching import ImportWatch, Patches, Slot
from rocm_accel.settings import Settings
from rocm_accel.system import torch_internals

_TORCH = "torch.utils.checkpoint"
#: Each module has a class whose instances store such a function under an attribute. The reentrant checkpoints
#: of TE, Megatron and DeepSpeed copy torch's, down to that name, and all their contexts have one base class.
_HOLDERS = {
    "torch.autograd.function": ("BackwardCFunction", "run_function"),
    _TORCH: ("CheckpointFrame", "recompute_fn"),
    "transformer_engine.pytorch.distributed": ("_CheckpointFrame", "recompute_fn"),
}
_ADVICE = (
    "\n\nrocm_accel: if this step works without rocm_accel, an op took another route in the recomputation "
    "than in the forward. That happens when an attention mask is edited after an earlier layer has used it, "
    "or when a context such as sdpa_kernel covers only one of the two passes. Edit a copy of the mask, "
    'extend the context, or leave the op alone, as with enable(attention="host").'
)


class _Recomputing(threading.local):
    #: The number of the checkpoint that this thread is recomputing.
    number: int | None = None


class Checkpoints:
    def __init__(self) -> None:
        #: This many checkpoints have begun their forward.
        self.count = 0
        self.recomputing = _Recomputing()
        self._settings: Settings | None = None
        self._switch: Callable[[Settings | None], None] = lambda settings: None
        self._patches: Patches | None = None
        self._imports = ImportWatch()
        self._lock = threading.RLock()
        self._borrowers = 0
        self._to_restore: Settings | None = None

    def follow(self, settings: Settings | None, switch: Callable[[Settings | None], None]) -> None:
        """Note the settings that ``switch`` has just put in force. None stands for ``disable()``."""
        self._settings, self._switch = settings, switch
        if settings is None and self._patches is not None:
            self._imports.cancel()
            self._patches.restore()
            self._patches = None
        elif settings is not None and self._patches is None:
            self._patches = Patches()
            for name in _HOLDERS:
                self._imports.add(name, functools.partial(self._patch, self._patches))

    def _patch(self, patches: Patches, module: ModuleType) -> None:
        name, attribute = _HOLDERS[module.__name__]
        holder = torch_internals.find(name) if module.__name__ == _TORCH else getattr(module, name, None)
        if holder is not None:
            setattr(holder, attribute, self._stored_function(attribute))
            patches.on_restore(functools.partial(delattr, holder, attribute))
        if (slot := Slot(holder, "check_recomputed_tensors_match")).get():
            patches.wrap(slot, _with_advice)

    def _stored_function(self, attribute: str) -> property:
        def remembering(value: Any, settings: Settings | None, number: int | None) -> Any:
            is_bare = callable(value) and not isinstance(value, _Recomputation)
            return _Recomputation(value, settings, number) if is_bare else value

        def store(holder: Any, function: Any) -> None:
            self.count += 1
            vars(holder)[attribute] = remembering(function, self._settings, self.count)

        def load(holder: Any) -> Any:
            if attribute not in vars(holder):
                raise AttributeError(attribute)
            return remembering(vars(holder)[attribute], None, None)

        return property(load, store, lambda holder: vars(holder).pop(attribute))

    @contextlib.contextmanager
    def as_in_forward(self, settings: Settings | None, number: int | None) -> Iterator[None]:
        with self._lock:
            # Each GPU has its own backward thread. The last one to finish switches back.
            if not self._borrowers:
                self._to_restore = self._settings
            self._borrowers += 1
        outer, self.recomputing.number = self.recomputing.number, number
        try:
            self._put_in_force(settings)
            yield
        finally:
            self.recomputing.number = outer
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers:
                    self._put_in_force(self._to_restore)

    def _put_in_force(self, settings: Settings | None) -> None:
        with self._lock:
            if settings != self._settings:
                self._switch(settings)


checkpoints = Checkpoints()


class _Recomputation:
    def __init__(self, function: Callable[..., Any], settings: Settings | None, number: int | None) -> None:
        # That module imports torch, which enable() may come before.
        from rocm_accel.running.contexts import Answers

        self._function, self._settings, self._number = function, settings, number
        self._answers = Answers.now()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with checkpoints.as_in_forward(self._settings, self._number), self._answers.given_again():
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The function may be a module, whose parameters its checkpoint asks for."""
        return getattr(object.__getattribute__(self, "_function"), name)


def _with_advice(original: Callable[..., Any]) -> Callable[..., Any]:
    def check(*args: Any) -> Any:
        try:
            return original(*args)
        except RuntimeError as error:
            error.args = (f"{error}{_ADVICE}",)
            raise

    return check
