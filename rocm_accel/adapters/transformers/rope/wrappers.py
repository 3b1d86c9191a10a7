"""Routing the RoPE functions of a modeling module."""

from __future__ import annotations

import functools
from types import ModuleType

from rocm_accel.adapters.patching import Patches, Slot, namespaces, without_replacements
from rocm_accel.adapters.probing.reflection import function_of
from rocm_accel.adapters.probing.rotations import Parameters
from rocm_accel.adapters.transformers import unserved
from rocm_accel.adapters.transformers.functions import hosts_function, wrap_function
from rocm_accel.adapters.transformers.rope import complex_tables
from rocm_accel.adapters.transformers.rope.translation import Translator


def patch_model(module: ModuleType, patches: Patches) -> None:
    for name, value in list(vars(module).items()):
        function = None if name.startswith("_") else function_of(value)
        if function is None:
            continue
        translator = Translator
        if (parameters := Parameters.of(function)) is None:
            if not complex_tables.is_candidate(function):
                continue
            translator, parameters = complex_tables.ComplexTranslator, complex_tables.PARAMETERS
        if hosts_function(slot := Slot(module, name), patches) is None:
            continue
        if value is function:
            patches.wrap(slot, translator(function, parameters, patches).wrap_function)
            for path, held in _holders(name, patches):
                # A replacement from before the last disable() routes nothing either.
                if without_replacements(held) is function:
                    note = f"{path} imported {slot.describe()} before enable(), and its calls are not routed"
                    patches.note(note)
        else:
            wrap_function(slot, translator(function, parameters, patches).around, patches)
    unserved.count_in(module, "rope", patches)


@functools.lru_cache(maxsize=64)
def _holders(name: str, patches: Patches) -> list[tuple[str, object]]:
    """Search other modules for the name once for each ``enable()``. Later imports get the replacement."""
    return [(path, names.get(name)) for path, names in _other_namespaces(patches) if name in names]


@functools.lru_cache(maxsize=1)
def _other_namespaces(patches: Patches) -> list[tuple[str, dict[str, object]]]:
    return [(path, names) for path, _, names in namespaces() if not path.startswith("transformers.")]
