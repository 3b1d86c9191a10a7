"""Routing PEFT's LoRA layers. Their base layers still run, and nothing is put on any module."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rocm_accel.adapters.class_router import ClassRouter
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.peft import HOST
from rocm_accel.adapters.peft.layers import read_call
from rocm_accel.adapters.probing.probe import NotTheOp
from rocm_accel.adapters.transformers.head import taken_over
from rocm_accel.ops.lora import runner
from rocm_accel.ops.lora.call import LoraCall
from rocm_accel.running.runner import Runner

_FROZEN_A = NotTheOp("has a frozen lora_A, as in LoRA-FA, for which PEFT does not keep the input")
_runner = Runner(HOST, "lora", LoraCall, runner.bind)


class LoraRouter(ClassRouter):
    op = "lora"
    usual_name = "Linear"
    further_arguments = NotTheOp("takes more than its input, as with mixed adapters or MultiheadAttention")

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        return any(base.__name__ == "LoraLayer" for base in module_class.__mro__)

    def run(self, module: Any, x: Tensor) -> Tensor | None:
        if (logits := taken_over(module, x)) is not None:
            return logits
        if isinstance(call := read_call(module, x), str):
            self.decline(module, call)
            return None
        if torch.is_grad_enabled() and call.b.requires_grad and not call.a.requires_grad:
            self.decline(module, _FROZEN_A)
            return None
        if (pending := _runner.run(call)) is None:
            return None
        x, add_adapter = pending
        return add_adapter(module.base_layer(x))


def patch(layers: ModuleType, patches: Patches) -> None:
    LoraRouter.patch(HOST, layers, patches)
