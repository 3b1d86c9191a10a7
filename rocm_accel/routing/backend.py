"""What routing asks of a back end. Each op adds the signatures of its ``forward`` and ``backward``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from rocm_accel.libraries.hazard import Hazard
from rocm_accel.libraries.tile import Tile, Tiles
from rocm_accel.reporting.reasons import Reason, unsupported
from rocm_accel.routing.op import Baseline, Feature

Kind = TypeVar("Kind")
Call = TypeVar("Call")


class Limits(NamedTuple):
    """What a back end declares that it can do. The conformance test holds it to exactly this."""

    #: Allowed for every dtype among the fields of a kind.
    dtypes: tuple[torch.dtype, ...]
    #: From the op's ``select``.
    lacks: Mapping[str, Feature] = {}

    def broken_by(self, kind: Any) -> list[Reason]:
        dtypes = dict.fromkeys(field for field in kind if isinstance(field, torch.dtype))
        broken = [str(dtype) for dtype in dtypes if dtype not in self.dtypes]
        broken += [f.phrase.format(kind=kind) or word for word, f in self.lacks.items() if f.is_in(kind)]
        return [unsupported(f"does not take {what}") for what in broken]


class Backend(ABC, Generic[Kind, Call]):
    """Refuse before the call: kernels ignore options, write out of bounds and abort."""

    limits: Limits
    #: What the user can do if its kernels truncate where they should round.
    truncation_remedy = ""
    #: A plan's. They never change, since each set gets its own instance, which is vetted by itself.
    tiles: Tiles = ()

    def limits_on(self, device: torch.device) -> Limits:
        return self.limits

    @abstractmethod
    def refusals(self, kind: Kind, baseline: Baseline) -> list[Reason]:
        """Every reason not to take this kind of call, in either direction. Asked once for each kind.

        Naming the back end, or a plan's choice of it, overrides ``NOT_BUILT``, ``OPT_IN`` and ``NO_GAIN``.
        """

    def check_call(self, call: Call) -> Reason | None:
        """A limit on lengths or strides, which a kind does not show. Asked often, so keep it cheap."""
        return None

    def tile_choices(self, kind: Kind, size: int) -> Mapping[str, list[Tile]]:
        """For each of the op's ``tiled_kernels`` that such a call runs: its default tile, and a few more."""
        return {}

    def hazard(self, kind: Kind) -> Hazard | None:
        return None

    def prepare(self, kind: Kind) -> None:
        """Import and bind what this kind needs, or raise ``Unusable``."""
