"""The table of ops and hosts. It imports neither torch nor a host."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocm_accel.libraries.tile import Tiles
    from rocm_accel.routing.op import Op

#: This stands in the place of a back end for the code that the host library itself would run.
HOST_BACKEND = "host"
#: The report lists calls of the public functions under this host.
DIRECT = "direct"
#: The report lists a host's slow delta rules and scans under this op, for which we have no back end.
RECURRENCE = "recurrence"

#: By the name in settings, reports and plans: the op's folder.
OPS = {
    "rope": "rocm_accel.ops.rope",
    "attention": "rocm_accel.ops.attention",
    "norm": "rocm_accel.ops.norm",
    "glu": "rocm_accel.ops.glu",
    "experts": "rocm_accel.ops.experts",
    "loss": "rocm_accel.ops.loss",
    "lora": "rocm_accel.ops.lora",
    "conv": "rocm_accel.ops.conv",
}
#: These have back ends, a setting and checks too. They have no public function, and nothing to tune.
STEP_OPS = {"decode": "rocm_accel.ops.decode"}
#: By the name that users give it: the host's adapter.
HOSTS = {
    "transformers": "rocm_accel.adapters.transformers:TransformersAdapter",
    "peft": "rocm_accel.adapters.peft:PeftAdapter",
    "transformer_engine": "rocm_accel.adapters.transformer_engine:TransformerEngineAdapter",
    "apex": "rocm_accel.adapters.apex:ApexAdapter",
    "megatron": "rocm_accel.adapters.megatron:MegatronAdapter",
    "torch": "rocm_accel.adapters.torch:TorchAdapter",
}

_backends: dict[tuple[object, ...], Any] = {}


def all_ops() -> dict[str, str]:
    return OPS | STEP_OPS


def op(name: str) -> Op:
    return importlib.import_module(all_ops()[name]).OP


def public_function(name: str) -> Any:
    return pkgutil.resolve_name(f"{OPS[name]}.api:{op(name).function}")


def cases(name: str) -> Any:
    """The op's module of sample cases. ``routing/samples.py`` says what it holds."""
    return importlib.import_module(f"{all_ops()[name]}.cases")


def backend(op_name: str, name: str, tiles: Tiles = ()) -> Any:
    """The one instance of a back end with these tiles. Its module is imported when a call first needs it."""
    if (key := (op_name, name, *tiles)) not in _backends:
        instance = pkgutil.resolve_name(f"{all_ops()[op_name]}.backends.{op(op_name).backends[name]}")()
        instance.tiles = tiles
        _backends.setdefault(key, instance)
    return _backends[key]
