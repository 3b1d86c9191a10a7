"""Watching the ops of a trial pass, for uses of the row's length that a short trial would not show."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import Tensor, nn

from rocm_accel.system.torch_internals import TorchDispatchMode

aten = torch.ops.aten
_MODELS = "transformers.models."


def running_layer() -> str:
    """Name the innermost of the modules that are running and have modules of their own."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    modules = (frame.f_locals.get("self") for frame in frames)
    layers = (x for x in modules if isinstance(x, nn.Module) and type(x).__module__.startswith(_MODELS))
    return next((type(layer).__name__ for layer in layers if any(True for _ in layer.children())), "it")


class TokenFlow(TorchDispatchMode):  # type: ignore[misc]
    """This mode notes an ``obstacle``, and turns the embeddings of the ``is_poisoned`` tokens into NaN."""

    def __init__(self, model: nn.Module, length: int, is_poisoned: Tensor | None = None) -> None:
        super().__init__()
        self.obstacle: str | None = None
        #: Each layer whose result may hold NaN where it should not comes with a flag that says if it does.
        self._suspects: list[tuple[str, Tensor]] = []
        self._length, self._is_poisoned = length, is_poisoned
        self._tables = {id(table) for table in (*model.buffers(), *model.parameters())}
        #: These tensors derive from ``arange`` over the row. They are held, so that no id is reused.
        self._counts: dict[int, Tensor] = {}

    def poison(self, embeddings: Tensor) -> Tensor:
        if self._is_poisoned is None or embeddings.shape[:-1] != (1, self._length):
            return embeddings
        return embeddings.masked_fill(self._is_poisoned[:, None], torch.nan)

    def leaking_layer(self) -> str:
        return next((name for name, has_leaked in self._suspects if has_leaked), "it")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        name = op.overloadpacket
        if name is aten.embedding:
            if any(args[3:]):
                self._note(
                    "its embedding has sparse or scale_grad_by_freq, whose gradient counts the padding"
                )
            return self.poison(result)
        if self._is_poisoned is not None and name in (aten.mm, aten.addmm) and len(result) == self._length:
            # Whatever mixes tokens is followed by a projection in the same layer, or in the next one.
            self._suspects.append((running_layer(), (result.isnan().any(1) > self._is_poisoned).any()))
        if name is aten.slice and id(args[0]) in self._tables and result.shape != args[0].shape:
            if self._length in result.shape:
                self._note("it slices a weight or buffer by the sequence length, which packing changes")
        elif name is aten.cumsum and result.ndim and result.shape[args[1]] == self._length:
            self._note("it takes a cumsum along the sequence, as experts with a capacity do")
        # A count that only serves as an index, as it does for experts, changes no value.
        operands = args if torch.Tag.pointwise in op.tags else args[:1]
        if (name is aten.arange and len(result) == self._length) or any(
            id(operand) in self._counts for operand in operands
        ):
            self._counts[id(result)] = result
            if result.is_floating_point():
                self._note("it derives positions from the sequence length, and not only from position_ids")
        return result

    def _note(self, obstacle: str) -> None:
        """Ignore our own ops, whose plain PyTorch back ends count tokens without changing any result."""
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not any(caller.startswith("rocm_accel.ops.") for caller in callers):
            self.obstacle = obstacle
