"""Reading ``cu_seqlens`` on the CPU, which waits for the device.

Every call reads them again. Nothing about a tensor shows that its values are unchanged: a collective refills
a buffer without changing its identity or its version.
"""

from __future__ import annotations

from typing import Any

from rocm_accel.adapters.signature import Arguments
from rocm_accel.ops.attention.readback import Readback
from rocm_accel.ops.shared.arguments import check_index_vector

_NAMES = ("cu_seqlens_q", "cu_seqlens_kv")


def read(arguments: Arguments, layout: str) -> dict[str, tuple[int, ...]]:
    """By the argument's name. One wait serves them all."""
    padded = [f"{name}_padded" for name in _NAMES if layout == "thd"]
    given = {name: arguments[name] for name in (*_NAMES, *(n for n in padded if arguments[n] is not None))}
    for name, tensor in given.items():
        check_index_vector(name, tensor, 2)
    device = given["cu_seqlens_q"].device
    values: Any = Readback(*(tensor.to(device) for tensor in given.values())).values()
    return {name: tuple(array.tolist()) for name, array in zip(given, values, strict=True)}
