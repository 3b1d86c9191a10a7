"""Reading the tree of closures in which transformers states a mask."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Patches, Slot
from rocm_accel.ops.attention.call import CAUSAL, FULL, Window

# The host's names for the nodes that we understand.
_CAUSAL = "causal_mask_function"
_BIDIRECTIONAL = "bidirectional_mask_function"
_AND = "and_masks"
_WINDOW = "sliding_window_overlay"
_TWO_WAY_WINDOW = "sliding_window_bidirectional_overlay"
_DOCUMENTS = "packed_sequence_mask_function"
_RESTART = "remap_positions_for_packed_sequence"
_CHUNKS = "chunked_overlay"
_OR = "or_masks"
_BLOCKS = "blockwise_overlay"
_FACTORIES = (_AND, _WINDOW, _TWO_WAY_WINDOW, _DOCUMENTS, _RESTART, _CHUNKS)


class Chunks(NamedTuple):
    """A token sees only those in its own chunk."""

    size: int
    #: This [batch] tensor says where each row's first chunk begins.
    left_padding: Tensor
    #: Where these [batch, length] positions are given, chunks are counted by them and not along the row.
    positions: Tensor | None


class MaskRule(NamedTuple):
    window: Window = FULL
    #: A token sees only the keys that have its own number in this [batch, keys] tensor.
    documents: Tensor | None = None
    chunks: Chunks | None = None
    #: Each may show a query further keys. It is a mask function, or [batch, keys] image numbers, -1 for text.
    overlays: tuple[Any, ...] = ()
    #: This window and the documents limit what the overlays show. It is None where the tree is not so simple.
    around_overlays: Window | None = None


class MaskReader:
    """Nodes are known by the identity of their code, so nothing that a model supplies can pass for one."""

    def __init__(self, masking_utils: ModuleType) -> None:
        self._names: dict[int, str] = {}
        #: The code objects are kept alive, so that no other code can get their ids.
        self._codes: list[CodeType] = []
        for name in (_CAUSAL, _BIDIRECTIONAL, _OR, _BLOCKS, *_FACTORIES):
            function = getattr(masking_utils, name, None)
            code = getattr(function, "__code__", None)
            if code is not None and code.co_filename == masking_utils.__file__:
                self._codes.append(code)
                closures = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
                self._names.update({id(node): name for node in closures or [code]})

    def read(self, mask_function: object) -> MaskRule | None:
        """Reads an AND of causality, windows, chunks and packing, with overlays. Other trees give None."""
        windows, documents, chunks, restarts = [], [], [], False
        overlays: list[Any] = []
        around, is_simple = FULL, True
        # Each node comes with the positions that it gets in the place of indices, and whether it is in an OR.
        pending: list[tuple[Any, Tensor | None, bool]] = [(mask_function, None, False)]
        while pending:
            node, positions, is_overlaid = pending.pop()
            name, captured = self.open(node)
            children = captured.get("mask_functions")
            chunk_size, left_padding = captured.get("chunk_size"), captured.get("left_padding")
            size, numbers = captured.get("sliding_window"), captured.get("packed_sequence_mask")
            window = FULL
            if name == _AND and children is not None:
                pending.extend([(child, positions, is_overlaid) for child in children])
            elif name == _OR and children:
                pending.append((children[0], positions, True))
                is_simple = is_simple and positions is None and not overlays
                for child in children[1:]:
                    blocks = self.open(child)[1].get("block_sequence_ids")
                    if blocks is None and positions is not None:
                        return None
                    overlays.append(child if blocks is None else blocks)
            elif name == _CHUNKS and isinstance(chunk_size, int) and isinstance(left_padding, Tensor):
                chunks.append(Chunks(chunk_size, left_padding, positions))
                is_simple = False
            elif name == _WINDOW and isinstance(size, int) and size > 0:
                window = Window(size - 1, None)
            elif name == _TWO_WAY_WINDOW and isinstance(size, int) and size >= 0:
                window = Window(size, size)
            elif name == _DOCUMENTS and isinstance(numbers, Tensor):
                documents.append(numbers)
                is_simple = is_simple and not is_overlaid
            elif name == _RESTART and "mask_function" in captured and "position_ids" in captured:
                # Within a document, positions and indices are the same distances apart.
                pending.append((captured["mask_function"], captured["position_ids"], is_overlaid))
                restarts = True
            elif name == _CAUSAL:
                window = CAUSAL
            elif name != _BIDIRECTIONAL:
                return None
            windows.append(window)
            around = around if is_overlaid else _narrowest([around, window])
        if len(documents) > 1 or len(chunks) > 1 or (restarts and not documents):
            return None
        parts = documents[0] if documents else None, chunks[0] if chunks else None
        return MaskRule(_narrowest(windows), *parts, tuple(overlays), around if is_simple else None)

    def open(self, node: Any) -> tuple[str | None, dict[str, Any]]:
        """Returns the node's name, if we know it, and the variables that it has captured."""
        if (name := self._names.get(id(getattr(node, "__code__", None)))) is None:
            return None, {}
        cells = zip(node.__code__.co_freevars, node.__closure__ or (), strict=True)
        return name, {variable: cell.cell_contents for variable, cell in cells}


def _narrowest(windows: list[Window]) -> Window:
    lefts = [window.left for window in windows if window.left is not None]
    rights = [window.right for window in windows if window.right is not None]
    return Window(min(lefts) if lefts else None, min(rights) if rights else None)


class TracedMaskReader(MaskReader):
    """``torch.compile`` cannot look into a closure, so the host's factories label what they make."""

    def __init__(self, masking_utils: ModuleType, patches: Patches, is_tracing: Callable[[], bool]) -> None:
        leaves = [(name, getattr(masking_utils, name, None)) for name in (_CAUSAL, _BIDIRECTIONAL)]
        self._leaves = [(name, function) for name, function in leaves if owner_of(function) == "transformers"]
        for name in _FACTORIES:
            if owner_of((slot := Slot(masking_utils, name)).get()) == "transformers":
                patches.wrap(slot, functools.partial(_labelling, name=name, is_tracing=is_tracing))

    def open(self, node: Any) -> tuple[str | None, dict[str, Any]]:
        for name, function in self._leaves:
            if node is function:
                return name, {}
        return getattr(node, "made_by", (None, {}))


def _labelling(original: Callable[..., Any], name: str, is_tracing: Callable[[], bool]) -> Callable[..., Any]:
    parameters = tuple(inspect.signature(original).parameters)

    def factory(*args: Any, **kwargs: Any) -> Any:
        node = original(*args, **kwargs)
        if is_tracing():
            given = {parameters[0]: args} if name == _AND else dict(zip(parameters, args, strict=False))
            node.made_by = name, {**given, **kwargs}
        return node

    return factory
