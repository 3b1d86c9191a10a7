"""Apex as a host. Its versions say little, so the module's contents decide."""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar

from rocm_accel.adapters.base import Adapter, installed_version
from rocm_accel.reporting.reasons import Code, Reason, unavailable
from rocm_accel.settings import APEX_SWITCH, Settings

#: Every Apex has one of these. The ``apex`` on PyPI, a web toolkit, has none.
_LANDMARKS = ("multi_tensor_apply", "normalization", "optimizers", "transformer")


class ApexAdapter(Adapter):
    package = "apex"
    versions = ""
    ops: ClassVar = {"rope": "rope"}
    entry = "apex.transformer.functional.fused_rope"

    def version(self) -> str | None:
        return installed_version(self.package)

    def wanted_ops(self, settings: Settings) -> Collection[str] | str:
        return f"{APEX_SWITCH} is off" if settings.apex_switch is False else super().wanted_ops(settings)

    def why_nothing_to_patch(self) -> Reason | None:
        """Judge by the files, because importing Apex can start a build."""
        if self.has_file("transformer", "functional", "fused_rope.py"):
            return None
        if any(map(self.has_file, _LANDMARKS)):
            return unavailable(f"this Apex has no {self.entry}")
        remedy = "pip uninstall apex; if you need Apex, install it from https://github.com/ROCm/apex"
        text = "this is an unrelated package named apex, not NVIDIA's or ROCm's Apex"
        return Reason(Code.WRONG_PACKAGE, text, remedy)
