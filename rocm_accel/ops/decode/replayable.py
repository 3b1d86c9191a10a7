"""Running a step that is to be replayed. It stops before the first op that a replay would get wrong.

CUDA would refuse some such ops in a capture, but ROCm before 7.14 may let them pass.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from rocm_accel.ops.decode.backends import shortcuts
from rocm_accel.ops.decode.call import NotReplayed
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.system import devices
from rocm_accel.system.torch_internals import TorchDispatchMode, schema_of

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_NO_DROPOUT = "call model.eval() before generate, or give TRL's trainer disable_dropout=True"


class OpCheck(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, device: torch.device, watched: Collection[int] = ()) -> None:
        """It notes whether the step reads a storage at one of the ``watched`` addresses."""
        super().__init__()
        self._device = device
        self._dtypes = {torch.float16 if devices.allows_tf32(device, torch.float32) else torch.float32}
        #: The step's own code may catch what we raise.
        self.objection: tuple[str, ...] = ()
        self._watched, self.has_read_watched = watched, False

    @property
    def epsilon(self) -> float:
        """The precision of the coarsest dtype that the step has computed in."""
        return epsilon(*(dtype for dtype in self._dtypes if dtype.is_floating_point))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if why := self._objection_to(op, args, kwargs):
            self.objection = why
            raise NotReplayed(*why)
        if self._watched:
            given = (
                x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list) else [arg])
            )
            self.has_read_watched |= any(
                type(x) is Tensor and x.untyped_storage().data_ptr() in self._watched for x in given
            )
        if isinstance(result := shortcuts.run(op, args, kwargs), Tensor):
            self._dtypes.add(result.dtype)
        return result

    def _objection_to(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, ...]:
        packet, tags = op.overloadpacket, op.tags
        if packet in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            waits = any(index.dtype == torch.bool or index.device != args[0].device for index in indices)
            return _waiting_in(op) if waits else ()
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            return _waiting_in(op)
        if torch.version.hip and packet.__name__ == "_grouped_mm":
            return _waiting_in(op)
        # Scores have four axes, and a router's logits have fewer.
        if packet is _aten.topk and args[0].ndim == 4:
            return (
                "its attention picks keys by rank, and a cache of another size would break ties otherwise",
            )
        if torch.Tag.nondeterministic_seeded in tags and _draws(op, args, kwargs):
            return "its step draws random numbers, as dropout does", _NO_DROPOUT
        if (
            (packet is _aten.lift_fresh and args[0].device == self._device)
            or (
                packet is _aten._to_copy
                and (kwargs.get("device") or args[0].device).type != args[0].device.type
            )
            or (packet is _aten.copy_ and args[0].device != args[1].device)
        ):
            return ("its step copies a tensor between the CPU and the GPU",)
        return ()


def _waiting_in(op: Any) -> tuple[str]:
    """Names the model's function too, since the op alone would tell a user nothing."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    places = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames)
    place = next((place for place in places if not place[0].startswith(("torch.", "rocm_accel."))), ())
    return (f"its step reads values from the GPU ({op.overloadpacket.__name__} in {'.'.join(place)})",)


def _draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """torch counts every fused attention as random."""
    names = [argument.name for argument in schema_of(op).arguments]
    return "dropout_p" not in names or bool(dict(zip(names, args, strict=False), **kwargs).get("dropout_p"))


@contextlib.contextmanager
def checked(check: OpCheck) -> Iterator[None]:
    """Runs a step that is to be replayed."""
    # A graph has to cast the weights itself, and autocast must not keep a cast that was only captured.
    torch.clear_autocast_cache()
    devices.replay.is_prepared, check.objection = True, ()
    try:
        with check:
            yield
    finally:
        devices.replay.is_prepared = False
        torch.clear_autocast_cache()
    if check.objection:
        raise NotReplayed(*check.objection)
