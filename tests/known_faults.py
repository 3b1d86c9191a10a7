"""The known faults of AITER and AOTriton, as calls that the library and every patch must get right.

Each fault has the calls that meet it, and their nearest neighbours that do not. ``served_by`` says who hands
a call to the kernel: the library, or the patch for a host. The others must leave it alone.
``ops/test_known_faults.py`` runs these tables on the library, and ``patches/patched`` on the patches.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from tests import formulas
from tests.doubles.aiter_machine import real_release
from tests.doubles.rocm import RELEASES, Build
from tests.ops.attention.cases import CAUSAL, Case
from tests.support import assert_near, results_and_gradients

NOBODY, LIBRARY = frozenset(), frozenset({"library"})
ALL = LIBRARY | {"apex", "transformer_engine", "transformers"}


class Aiter(NamedTuple):
    version: str
    architecture: str = "gfx942"
    #: Where the mend is in AITER's Python, the release that ``AITER_FOLDER`` must have reached.
    python: tuple = ()


class Attention(NamedTuple):
    machine: Aiter | Build
    case: Case
    served_by: frozenset
    dtype: torch.dtype = torch.bfloat16
    is_deterministic: bool = False
    #: Gives the keys another layout.
    arrange: Callable = lambda keys: keys

    def check(self, attend):
        """``attend`` takes and gives what ``Case.formula`` does."""
        inputs = self.case.inputs("cpu", self.dtype)
        torch.use_deterministic_algorithms(self.is_deterministic)
        try:
            ours = results_and_gradients(lambda q, k, v: attend(q, self.arrange(k), v), inputs)
        finally:
            torch.use_deterministic_algorithms(False)
        formula = self.case.formula
        exact = results_and_gradients(lambda q, k, v: formula(q, self.arrange(k), v), inputs, torch.float64)
        assert_near(ours, exact, 2 * torch.finfo(self.dtype).eps)


class Rope(NamedTuple):
    machine: Aiter
    served_by: frozenset
    #: Of an input of [batch, length, heads, channels].
    shape: tuple = (2, 3, 2, 8)
    strides: tuple | None = None
    #: Of the table of angles.
    row_stride: int = 8

    def check(self, rotate):
        """``rotate`` takes the input, and angles of [length, channels]."""
        # Untouched pages are never committed.
        x = torch.empty_strided(self.shape, self.strides or torch.empty(self.shape).stride())
        x.copy_(torch.randn(self.shape))
        angles = torch.randn(self.shape[1], self.row_stride)[:, :8]
        cos, sin = angles.double().cos()[:, None], angles.double().sin()[:, None]
        exact = results_and_gradients(lambda x: formulas.rotate(x, cos, sin), [x], torch.float64)
        assert_near(results_and_gradients(lambda x: rotate(x, angles), [x]), exact, 1e-6)


class Size(NamedTuple):
    """A call that is too large to run, so only the guard is asked."""

    machine: Aiter
    tokens: int
    served_by: frozenset

    def tensor(self):
        """[batch, length, heads, channels], with 2^10 elements of two bytes for each token."""
        return torch.empty(1, self.tokens, 8, 128, dtype=torch.float16, device="meta")


_SQUARE = Case(9, 9, (2, 1), (16, 16), options=CAUSAL)
_PACKED = _SQUARE._replace(queries=(0, 3, 20), keys=(0, 3, 20))
_LLAMA = _PACKED._replace(dims=(128, 128))
_WINDOW = _SQUARE._replace(options={"window": (2, 0)})

AITER_ATTENTION = {
    "assembly on any gpu": [
        Attention(Aiter("0.1.15", "gfx90a"), _LLAMA, NOBODY),
        Attention(Aiter("0.1.15", "gfx90a"), _SQUARE._replace(dims=(128, 128), options={}), NOBODY),
        Attention(Aiter("0.1.15", "gfx90a"), _LLAMA, ALL, torch.float16),
        Attention(Aiter("0.1.15", "gfx90a"), _LLAMA._replace(dims=(64, 64)), ALL),
        Attention(Aiter("0.1.15", "gfx942"), _LLAMA, ALL),
        Attention(Aiter("0.1.16", "gfx90a", python=(0, 1, 16)), _LLAMA, ALL),
    ],
    "broken packed backward": [
        Attention(Aiter("0.1.11", "gfx950"), _LLAMA, ALL),
        Attention(Aiter("0.1.12", "gfx950"), _LLAMA, NOBODY),
        Attention(Aiter("0.1.13.post1", "gfx950"), _LLAMA, NOBODY),
        Attention(Aiter("0.1.14", "gfx950"), _LLAMA, ALL),
        Attention(Aiter("0.1.13", "gfx950"), _LLAMA._replace(heads=(2, 2)), ALL),
        Attention(Aiter("0.1.13", "gfx942"), _LLAMA, ALL),
        # The patch makes every call a packed one.
        Attention(Aiter("0.1.13", "gfx950"), _SQUARE._replace(dims=(128, 128)), LIBRARY),
    ],
    "no backward for radeon": [
        Attention(Aiter("0.1.20", name), _PACKED, NOBODY) for name in ("gfx1100", "gfx1151", "gfx1201")
    ],
    "no build for this gpu": [Attention(Aiter("0.1.20", "gfx908"), _PACKED, NOBODY)],
    "one query with grouped heads": [
        Attention(Aiter("0.1.20"), Case(1, 9, (2, 1), (192, 128)), NOBODY),
        Attention(Aiter("0.1.20"), Case(1, 9, (2, 2), (192, 128)), LIBRARY),
    ],
    "a window of no earlier keys": [
        # The patch makes each token a sequence, which needs no window.
        Attention(Aiter("0.1.20"), _LLAMA._replace(options={"window": (0, 0)}), ALL - LIBRARY),
        Attention(Aiter("0.1.20"), _LLAMA._replace(options={"window": (1, 0)}), ALL),
    ],
    "keys with a stride of zero": [
        Attention(Aiter("0.1.20"), _SQUARE, ALL, arrange=lambda keys: keys[:1].expand_as(keys))
    ],
    "head sizes without a kernel": [
        Attention(Aiter("0.1.20"), _SQUARE._replace(dims=(20, 20)), LIBRARY),
        Attention(Aiter("0.1.20"), _SQUARE._replace(dims=(256, 256)), ALL),
        Attention(Aiter("0.1.20"), _SQUARE._replace(dims=(264, 264)), NOBODY),
    ],
    "versions": [
        Attention(Aiter("0.1.4"), _PACKED, NOBODY),
        # Only the library can vet a release that it does not know.
        Attention(Aiter("0.2.0"), _PACKED, LIBRARY),
        # A build without AITER's git tags may have any of these faults.
        Attention(Aiter("0.1.0"), _PACKED, LIBRARY),
        Attention(Aiter("0.1.0", "gfx90a"), _LLAMA, NOBODY),
    ],
}

# The patches keep to the lowest limit of any release.
AITER_ATTENTION_SIZES = {
    "offsets in bytes": [
        Size(Aiter("0.1.11"), 2**20 - 1, ALL),
        Size(Aiter("0.1.11"), 2**20, NOBODY),
        Size(Aiter("0.1.12"), 2**21 - 1, LIBRARY),
        Size(Aiter("0.1.12"), 2**21, NOBODY),
    ]
}
AITER_ROPE_SIZES = {
    "32-bit offsets": [
        Size(Aiter("0.1.12"), 2**20 - 1, ALL),
        Size(Aiter("0.1.12"), 2**20, NOBODY),
        Size(Aiter("0.1.11"), 2**21 - 1, LIBRARY),
        Size(Aiter("0.1.11"), 2**21, NOBODY),
    ]
}

#: The transformers patch takes only dense inputs.
_COPIERS = ALL - {"transformers"}
AITER_ROPE = {
    "vectorised": [
        *(
            Rope(Aiter(version), _COPIERS, strides=(48, 16, 1, 2))
            for version in ("0.1.11", "0.1.12", "0.1.20")
        ),
        Rope(Aiter("0.1.12"), _COPIERS, strides=(2**29, 16, 8, 1)),
    ],
    "grid by token": [
        Rope(Aiter("0.1.11"), ALL, (2**16 - 1, 1, 1, 8)),
        Rope(Aiter("0.1.11"), NOBODY, (2**16, 1, 1, 8)),
        Rope(Aiter("0.1.12"), LIBRARY, (2**16, 1, 1, 8)),
    ],
    "a table's strides are ignored": [Rope(Aiter("0.1.20"), ALL, row_stride=16)],
    "no build for this gpu": [
        Rope(Aiter("0.1.20", "gfx908"), NOBODY),
        Rope(Aiter("0.1.20", "gfx90a"), ALL),
        Rope(Aiter("0.1.20", "gfx1201"), ALL),
    ],
}
#: Whether the RoPE patches take each version. The last two are those of builds without AITER's git tags.
ROPE_PATCH_VERSIONS = {"0.1.4": False, "0.1.5": True, "0.1.22": True, "0.2.0": False}
ROPE_PATCH_VERSIONS |= {"0.1.0": True, "0.1.dev1+ge404860": True}

#: Here a call is served if it reaches torch's flash op. The library has the efficient op for some others.
AOTRITON = {
    "windows": [
        *(Attention(RELEASES[release], _WINDOW, NOBODY) for release in ("2.6", "2.7", "2.8", "2.9")),
        Attention(RELEASES["2.11"], _WINDOW, ALL),
    ],
    "the anchor of a mask": [
        Attention(RELEASES["2.8"], _SQUARE._replace(queries=5), NOBODY),
        Attention(RELEASES["2.9"], _SQUARE._replace(queries=5), LIBRARY),
        Attention(RELEASES["2.13"], _WINDOW._replace(queries=5), LIBRARY),
        Attention(RELEASES["main"], _WINDOW._replace(queries=5), NOBODY),
    ],
    "a fully masked row": [Attention(RELEASES["2.11"], _SQUARE._replace(keys=5), LIBRARY)],
    "the counter of a packed mask": [
        Attention(RELEASES["2.6"], _PACKED, ALL),
        *(Attention(RELEASES[release], _PACKED, NOBODY) for release in ("2.7", "2.9")),
        Attention(RELEASES["2.9"], _PACKED._replace(options={}), ALL),
        Attention(RELEASES["2.11"], _PACKED, ALL),
    ],
    "padding in 0.8.0": [
        Attention(Build((2, 6), (0, 8, 0)), _PACKED, NOBODY),
        Attention(Build((2, 6), (0, 8, 0)), _SQUARE, LIBRARY),
    ],
    "values laid out unlike their keys": [
        Attention(
            RELEASES["2.9"], _SQUARE._replace(heads=(2, 2)), ALL, arrange=lambda k: k.mT.contiguous().mT
        ),
        Attention(RELEASES["2.9"], _SQUARE, ALL, arrange=lambda k: k.repeat(1, 1, 1, 2)[..., :16]),
    ],
    "wide heads": [
        Attention(RELEASES["2.6"], _SQUARE._replace(dims=(256, 256)), ALL),
        Attention(RELEASES["2.6"], _SQUARE._replace(dims=(264, 264)), NOBODY),
        Attention(Build((2, 13), (0, 12, 0), "gfx1151"), _SQUARE._replace(dims=(264, 264)), NOBODY),
    ],
    "atomic adds": [
        Attention(RELEASES["2.11"], _SQUARE._replace(heads=(2, 2)), NOBODY, is_deterministic=True),
        Attention(RELEASES["2.13"], _SQUARE._replace(heads=(2, 2)), LIBRARY, is_deterministic=True),
    ],
}


def each(table):
    """Runs a test once for each ``row``."""

    def marks(machine):
        is_too_old = isinstance(machine, Aiter) and machine.python > real_release()
        return pytest.mark.skipif(is_too_old, reason="the mend is in a later AITER's Python")

    rows = [
        pytest.param(row, id=f"{fault}-{number}", marks=marks(row.machine))
        for fault, rows in table.items()
        for number, row in enumerate(rows)
    ]
    return pytest.mark.parametrize("row", rows)
