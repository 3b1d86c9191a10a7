"""How an op describes itself to routing, the settings and the commands. This imports no torch."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Baseline(enum.IntEnum):
    """How the host would run a call if we did not."""

    UNFUSED = enum.auto()
    #: It runs a fused kernel that reads a dense mask.
    MASKED = enum.auto()
    #: It does so at a size where it is taken to be the faster, unless a plan says otherwise.
    SMALL = enum.auto()
    #: It runs a fused kernel with nothing to slow it down.
    FUSED = enum.auto()

    @property
    def word(self) -> str:
        """The word that a plan stores."""
        return "host masked" if self is Baseline.SMALL else f"host {self.name.lower()}"


class Feature(NamedTuple):
    """Something that a kind of call has or lacks. A kind is all of a call but its lengths and strides."""

    is_in: Callable[[Any], object]
    #: This completes "does not take ...", if the feature's word would not. It may name ``{kind.field}``.
    phrase: str = ""
    #: Plans and verify's failures name a kind by its stored features, so a released op cannot gain one.
    stored: bool = True


def _dtype(name: str) -> Feature:
    return Feature(lambda kind: str(kind.dtype) == f"torch.{name}")


DTYPE_FEATURES = {name: _dtype(name) for name in ("bfloat16", "float16", "float32", "float64")}


class Op(NamedTuple):
    #: The public function has this name in ``rocm_accel``, and in the op's ``api.py``, if there is one.
    function: str
    #: This maps each name, in default order, to its ``module:Class`` in the op's ``backends/``.
    backends: Mapping[str, str]
    #: Their words are the one vocabulary of the back ends' limits, of plans and of verify's failures.
    features: Mapping[str, Feature]
    only_when_named: tuple[str, ...] = ()
    #: A plan stores each back end's tiles under these names. ``Backend.tile_choices`` gives the candidates.
    tiled_kernels: Mapping[str, tuple[str, ...]] = {}
    #: Whether the same call can be worth taking from one ``Baseline`` and not from another.
    plans_by_baseline: bool = False
    #: Failing an exact match, a kind takes a plan's choice that has some of these words beside its own.
    further_words: Callable[[Any], Iterable[str]] = lambda kind: ()

    def default_order(self) -> list[str]:
        return [name for name in self.backends if name not in self.only_when_named]

    def select(self, *words: str) -> dict[str, Feature]:
        return {word: self.features[word] for word in words}

    def stored_words(self) -> list[str]:
        baselines = dict.fromkeys(baseline.word for baseline in Baseline) if self.plans_by_baseline else ()
        return [*(word for word, feature in self.features.items() if feature.stored), *baselines]

    def words_of(self, kinds: Iterable[Any], baseline: Baseline | None = None) -> frozenset[str]:
        """Return the stored words for one call of a host, which may take kernel calls of several kinds."""
        words = {w for kind in kinds for w, f in self.features.items() if f.stored and f.is_in(kind)}
        return frozenset({*words, baseline.word} if baseline and self.plans_by_baseline else words)

    def as_text(self, words: frozenset[str]) -> str:
        return ", ".join(word for word in self.stored_words() if word in words)
