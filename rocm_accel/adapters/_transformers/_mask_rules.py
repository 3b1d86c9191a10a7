"""Reading the tree of closures in which transformers states a mask."""

from __future__ import annotations

from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from ..._attention_call import FULL, Window

# The host's names for the nodes that we understand.
_CAUSAL = "causal_mask_function"
_BIDIRECTIONAL = "bidirectional_mask_function"
_AND = "and_masks"
_WINDOW = "sliding_window_overlay"
_TWO_WAY_WINDOW = "sliding_window_bidirectional_overlay"
_DOCUMENTS = "packed_sequence_mask_function"
_RESTART = "remap_positions_for_packed_sequence"


class MaskRule(NamedTuple):
    window: Window = FULL
    #: [batch, length] numbers. A token sees only those with its own.
    documents: Tensor | None = None


class MaskReader:
    """Nodes are known by the identity of their code, so nothing that a model supplies can pass for one."""

    def __init__(self, masking_utils: ModuleType) -> None:
        self._names: dict[int, str] = {}
        for name in (_CAUSAL, _BIDIRECTIONAL, _AND, _WINDOW, _TWO_WAY_WINDOW, _DOCUMENTS, _RESTART):
            function = getattr(masking_utils, name, None)
            if getattr(function, "__globals__", None) is vars(masking_utils):
                code = function.__code__  # type: ignore[union-attr]
                closures = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
                self._names.update({id(node): name for node in closures or [code]})

    def read(self, mask_function: object) -> MaskRule | None:
        """None unless the tree is an AND of causality, windows and packing."""
        lefts, rights, documents, restarts = [], [], [], False
        pending = [mask_function]
        while pending:
            node: Any = pending.pop()
            name = self._names.get(id(getattr(node, "__code__", None)))
            if name is None:
                return None
            cells = zip(node.__code__.co_freevars, node.__closure__ or (), strict=True)
            captured = {variable: cell.cell_contents for variable, cell in cells}
            match captured:
                case {"mask_functions": children} if name == _AND:
                    pending += children
                case {"sliding_window": int(size)} if name == _WINDOW and size > 0:
                    lefts.append(size - 1)
                case {"sliding_window": int(size)} if name == _TWO_WAY_WINDOW and size >= 0:
                    lefts.append(size)
                    rights.append(size)
                case {"packed_sequence_mask": Tensor() as numbers} if name == _DOCUMENTS:
                    documents.append(numbers)
                case {"mask_function": child} if name == _RESTART:
                    # Within a document, positions and indices are the same distances apart.
                    pending.append(child)
                    restarts = True
                case _ if name == _CAUSAL:
                    rights.append(0)
                case _ if name != _BIDIRECTIONAL:
                    return None
        if len(documents) > 1 or (restarts and not documents):
            return None
        return MaskRule(
            Window(min(lefts, default=None), min(rights, default=None)), next(iter(documents), None)
        )
