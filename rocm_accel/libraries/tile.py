"""How a Triton kernel with a matrix product is cut up and launched. This imports no torch."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """A program computes ``m x n`` results, ``k`` terms at a time, with ``stages`` loads in flight.

    Plans store these fields by name, so a new one needs a default.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    #: The GPU deals programs out over this many dies. With 1, the kernel does not reorder them.
    xcds: int = 1
    #: These three go to AMD's compiler, and zero keeps its default.
    matrix_instr_nonkdim: int = 0
    kpack: int = 0
    waves_per_eu: int = 0
    #: In attention, a program sums this many channels of its result. Zero means all of them.
    width: int = 0

    def compiler_options(self) -> dict[str, int]:
        names = ("matrix_instr_nonkdim", "kpack", "waves_per_eu")
        return {name: value for name in names if (value := getattr(self, name))}

    def stated(self) -> dict[str, int]:
        """Return the fields that differ from their defaults."""
        return {name: x for name, x in self._asdict().items() if x != self._field_defaults.get(name)}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.stated().items())


#: Each pair is a kernel's name and the tile that replaces its default.
Tiles = tuple[tuple[str, Tile], ...]
