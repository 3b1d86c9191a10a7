"""Counting the calls of transformers' reference delta rules and scans, which outweigh all our ops.

Other packages have the kernels. transformers calls those by itself once they are installed.
"""

from __future__ import annotations

import functools
import inspect
import re
from types import CellType, ModuleType
from typing import Any, NamedTuple

from rocm_accel.adapters.base import classes_of, names_used_by, owner_of
from rocm_accel.adapters.patching import Patches, Slot, without_replacements
from rocm_accel.adapters.probing.reflection import function_of, module_of
from rocm_accel.adapters.transformers import HOST, unserved
from rocm_accel.adapters.transformers.attention.loading import is_missing
from rocm_accel.adapters.transformers.functions import implementation_of
from rocm_accel.registry import RECURRENCE


class _Kernels(NamedTuple):
    what: str
    #: These match the names of the reference functions.
    functions: str
    package: str
    installation: str

    def cause(self) -> tuple[str, str]:
        text = f"its {self.what} runs transformers' slow reference code"
        if is_missing(self.package):
            return text, f"for a GPU, {self.installation}"
        check = f'python -c "import {self.package}" shows whether it can be imported'
        return f"{text}, although {self.package} is installed", f"{check}; if so, upgrade it"


_FLA = _Kernels("delta rule", r"delta_(rule|attention)$", "fla", "pip install fla-core")
_MAMBA = _Kernels(
    "scan",
    r"^mamba2?_(chunk_scan|selective_scan|selective_state_update)$",
    "mamba_ssm",
    "compile and install mamba-ssm and causal-conv1d",
)


def patch_model(modeling: ModuleType, patches: Patches) -> None:
    model = modeling.__name__.split(".")[-2]

    def count(slot: Slot, cause: unserved.Cause) -> None:
        patches.wrap(slot, functools.partial(unserved.count_only, RECURRENCE, cause, patches, name=model))

    for name, value in list(vars(modeling).items()):
        for kernels in (_FLA, _MAMBA):
            if re.search(kernels.functions, name) and (cell := _cell_with_the_reference(value)):
                count(Slot(cell, "cell_contents"), functools.partial(_always, kernels.cause()))
    # In older releases, a layer chooses for itself.
    for layer in classes_of(modeling):
        if "recurrent_gated_delta_rule" in names_used_by(vars(layer).get("forward")):
            count(Slot(layer, "forward"), functools.partial(_if_chosen_by_layer, _FLA.cause()))
        elif re.search("(Mixer|MambaLayer)$", layer.__name__):
            for name in vars(layer).keys() & {"torch_forward", "slow_forward"}:
                # With both packages there, it runs only on a CPU or by the user's choice.
                if is_missing(_MAMBA.package) or is_missing("causal_conv1d"):
                    count(Slot(layer, name), functools.partial(_always, _MAMBA.cause()))


def _cell_with_the_reference(value: object) -> CellType | None:
    """A Hub kernel skips the function, and so its cell."""
    if (function := without_replacements(function_of(value))) is None or owner_of(function) != HOST:
        return None
    cell = implementation_of(function)
    return cell if cell and cell.cell_contents is inspect.unwrap(function) else None


def _always(cause: tuple[str, str], *_: Any) -> tuple[str, str]:
    return cause


def _if_chosen_by_layer(cause: tuple[str, str], layer: Any, _: Any) -> tuple[str, str]:
    # The compiler traces this, and in torch 2.6 it cannot follow ``owner_of``.
    is_reference = module_of(layer.chunk_gated_delta_rule).startswith(f"{HOST}.")
    return cause if is_reference else ("", "")
