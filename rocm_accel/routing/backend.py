"""The one interface of every op's back ends: which calls they take, and how they run them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.tile import Tile, Tiles
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.op import Baseline, Feature

Kind = TypeVar("Kind")
Call = TypeVar("Call")
#: For each of a call's tensors, this says whether it takes a gradient.
Wanted = tuple[bool, ...]
#: It takes a call's tensors. It gives the result, which may be a tuple, and then what the backward needs:
#: tensors, and at the end at most one other object.
Forward = Callable[..., Sequence[Any]]
#: It takes the results' gradients, the call's tensors and what was kept. It gives each tensor's gradient.
Backward = Callable[..., Sequence[Any]]


class Recording(NamedTuple):
    """How autograd records a call. Inputs and results are named by their positions."""

    #: The backward needs no values of these inputs, so they are not saved.
    unread: tuple[int, ...] = ()
    #: These results depend on no input that takes a gradient.
    constant: tuple[int, ...] = ()
    #: Where the host would save a copy of an input, an edit of it raises an error that names this op.
    watched_op: str = ""
    #: These are such inputs. They have the shape of the first.
    watched: tuple[int, ...] = (0,)


class Limits(NamedTuple):
    """What a back end declares that it can do. The conformance test holds it to exactly this."""

    #: Every dtype among the fields of a kind must be one of these.
    dtypes: tuple[torch.dtype, ...]
    #: The op's ``select`` gives these.
    lacks: Mapping[str, Feature] = {}

    def broken_by(self, kind: Any) -> list[Reason]:
        dtypes = dict.fromkeys(field for field in kind if isinstance(field, torch.dtype))
        broken = [str(dtype) for dtype in dtypes if dtype not in self.dtypes]
        broken += [f.phrase.format(kind=kind) or word for word, f in self.lacks.items() if f.is_in(kind)]
        return [unsupported(f"does not take {what}") for what in broken]


class Candidate(ABC, Generic[Kind, Call]):
    """All that the router asks of a back end.

    Refuse before the call: kernels ignore options, write out of bounds and abort.
    """

    limits: Limits
    #: What the user can do if its kernels truncate where they should round.
    truncation_remedy = ""
    #: A plan's tiles never change, since each set gets its own instance, which is vetted by itself.
    tiles: Tiles = ()

    def limits_on(self, device: torch.device) -> Limits:
        return self.limits

    @abstractmethod
    def refusals(self, kind: Kind, baseline: Baseline) -> list[Reason]:
        """Gives every reason not to take this kind of call, in either pass. It is asked once for a kind.

        Naming the back end, or a plan's choice of it, overrides ``NOT_BUILT``, ``OPT_IN`` and ``NO_GAIN``.
        """

    def why_last(self, kind: Kind) -> Reason | None:
        """Says why, in the default order, it should have such a call only if no other back end takes it."""
        return None

    def check_call(self, call: Call) -> Reason | None:
        """Checks lengths and strides, which a kind does not show. It is asked for each new layout."""
        return None

    def hazard(self, kind: Kind) -> Hazard | None:
        return None

    def prepare(self, kind: Kind) -> None:
        """Import and bind what this kind needs, or raise ``Unusable``."""


class Backend(Candidate[Kind, Call]):
    """A back end with kernels, for both passes."""

    #: The op in plain, differentiable PyTorch. It takes a call.
    reference: Callable[[Any], Any]
    #: Whether its kernels are torch's own ops, which a dispatch mode sees.
    is_aten = False

    @abstractmethod
    def bind_forward(self, call: Any, wanted: Wanted) -> Forward:
        """Prepares for tensors with this call's shapes, strides and dtypes, without keeping any alive."""

    @abstractmethod
    def bind_backward(self, call: Any, grads: Sequence[Any], wanted: Wanted) -> Backward:
        """Prepares for gradients with the strides of these, too. That of an unused result is None."""

    def recording(self, call: Any, wanted: Wanted) -> Recording:
        return Recording()

    def formula(self, call: Any, kept: Sequence[Any]) -> Callable[[Any], Any]:
        """Gives the function of a call that stands for this forward pass where no kernel can serve."""
        return self.reference

    def checks_values(self, call: Call) -> bool:
        """Whether ``check_call`` reads this call's values, and so has to be asked for every such call."""
        return False

    def tile_choices(self, kind: Kind, size: int) -> Mapping[str, list[Tile]]:
        """Gives the default tile, and a few more, for each of the ``tiled_kernels`` that such a call runs."""
        return {}
