"""Kernels that somebody has registered over torch's own, as FlagGems and batch-invariant libraries do."""

from __future__ import annotations

import os
import re

import torch

from rocm_accel.system import torch_internals

_dump = torch_internals.find("dispatch_dump")
#: Every kernel that has been registered from Python has an entry, such as ``aten/mean.dim/CUDA``.
_REGISTERED: set[str] = (_dump and torch_internals.find("python_kernels")) or set()
_ON_OUR_DEVICES = re.compile(r"aten/([^/]+)/((?:Auto[a-z]+)?(?:CPU|CUDA)?|Composite\w+)")
#: ``library.py`` is the one file of torch's that registers kernels for others.
_BY_TORCH = re.compile(re.escape(os.path.dirname(torch.__file__)) + r"/(?!library\.py)")
#: These entries are rocm_accel's. Older versions of torch do not record who has registered a kernel.
own_entries: set[str] = set()
_count, _found = 0, ""


def foreign_kernel() -> str | None:
    """Names an op whose kernel has been replaced. Our kernels would skip the replacement."""
    global _count, _found
    if len(_REGISTERED) != _count or (_found and _found not in _REGISTERED):
        _count, _found = len(_REGISTERED), next(filter(_is_foreign, sorted(_REGISTERED - own_entries)), "")
    return f"a kernel has been registered over torch's own for {_found}" if _found else None


def _is_foreign(entry: str) -> bool:
    if not (match := _ON_OUR_DEVICES.fullmatch(entry)):
        return False
    op, key = match[1], match[2] or "CompositeImplicitAutograd"
    table = _dump(f"aten::{op}")
    if key in ("CPU", "CUDA") and f"{key} (inactive)" not in table and "Composite" not in table:
        # torch has no kernel of its own for this device.
        return False
    place = re.search(rf"^{key}(?:\[alias\])?: registered at (.*)", table, re.MULTILINE)
    return place is not None and not _BY_TORCH.match(place[1])
