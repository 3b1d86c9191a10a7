"""Megatron Core as a host. What it passes to Transformer Engine or Apex is theirs."""

from __future__ import annotations

import importlib
import sys
from typing import ClassVar

from rocm_accel.adapters.base import Adapter, installed_version
from rocm_accel.reporting.reasons import Reason, unavailable

HOST = "megatron"
ROPE_MODULE = "megatron.core.models.common.embeddings.rope_utils"


class MegatronAdapter(Adapter):
    package = HOST
    versions = ">=0.12,<0.22"
    ops: ClassVar = {"rope": "wrappers"}
    entry = ROPE_MODULE
    switched_ops = ("rope",)

    def version(self) -> str | None:
        """Megatron-LM is often a checkout on the path, which hides any installed release."""
        if sys.modules.get("megatron.core") is None:
            return installed_version("megatron-core")
        try:
            # The package sets its own version only after it has imported its models.
            return importlib.import_module("megatron.core.package_info").__version__
        except (ImportError, AttributeError):
            return None

    def why_nothing_to_patch(self) -> Reason | None:
        if self.has_file("core", "models", "common", "embeddings", "rope_utils.py"):
            return None
        return unavailable(f"this package has no {ROPE_MODULE}: it is not Megatron Core {self.versions}")
