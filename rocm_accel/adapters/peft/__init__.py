"""PEFT as a host. The modules beside this one import torch, so they are loaded only once PEFT has been."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import ClassVar

from rocm_accel.adapters.base import Adapter

HOST = "peft"
#: PEFT imports the second only when it builds a LoRA model and bitsandbytes is installed.
LAYER_MODULES = ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")


class PeftAdapter(Adapter):
    package = HOST
    versions = ">=0.16,<2"
    ops: ClassVar = {"lora": "wrappers"}

    def watch_modules(self, entry: ModuleType) -> None:
        for name in LAYER_MODULES:
            self.watch(name, functools.partial(self.patch_ops, "patch"))
