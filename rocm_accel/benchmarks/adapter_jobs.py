"""A model with LoRA adapters, loaded from a folder as stock PEFT or Unsloth loads it.

Unsloth rewrites transformers for good, and must be imported before it. So it gets a process of its own, and
this module imports no host until a model is loaded.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from rocm_accel.measuring import session
from rocm_accel.system.errors import is_out_of_memory

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_RANK = 16
#: These gradients are checked. The first layer's have come through every op.
_CHECKED = r"layers\.0\.(self_attn\.v_proj\.lora_A|mlp\.up_proj\.lora_B)"
#: With these Unsloth neither downloads nor reports anything.
UNSLOTH_VARIABLES = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


class Job(NamedTuple):
    folder: str
    vocabulary: int
    device: torch.device
    dtype: torch.dtype
    is_four_bit: bool
    longest_row: int

    def load(self) -> Any:
        import peft
        import transformers

        options: dict[str, Any] = {"dtype": self.dtype, "device_map": {"": self.device}}
        if self.is_four_bit:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=self.dtype,
            )
        with session.enabled():
            base = transformers.AutoModelForCausalLM.from_pretrained(self.folder, **options)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        base.enable_input_require_grads()
        adapters = peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=_PROJECTIONS)
        return _with_fixed_adapters(peft.get_peft_model(base, adapters))

    def load_in_unsloth(self) -> Any:
        loader = importlib.import_module("unsloth").FastLanguageModel
        model, _ = loader.from_pretrained(
            self.folder, max_seq_length=self.longest_row, dtype=self.dtype, load_in_4bit=self.is_four_bit
        )
        options = {"target_modules": _PROJECTIONS, "use_gradient_checkpointing": "unsloth"}
        return _with_fixed_adapters(loader.get_peft_model(model, r=_RANK, lora_alpha=_RANK, **options))


def _with_fixed_adapters(model: Any) -> Any:
    """Every process gets the same values, and none of them is zero."""
    adapters = sorted(item for item in model.named_parameters() if item[1].requires_grad)
    generator = torch.Generator(adapters[0][1].device).manual_seed(0)
    with torch.no_grad():
        for _, weight in adapters:
            weight.copy_(torch.randn(weight.shape, generator=generator, device=weight.device) / 100)
    return model.train()


def checked_gradients(model: Any) -> list[Tensor]:
    return [x.grad for name, x in model.named_parameters() if x.requires_grad and re.search(_CHECKED, name)]


def step(model: Any, tokens: Tensor, **options: Any) -> list[Tensor]:
    """Runs both passes under autocast, as ``Trainer`` does with ``bf16=True``."""
    model.zero_grad()
    tokens, dtype = tokens.to(model.device), model.get_input_embeddings().weight.dtype
    with torch.autocast(tokens.device.type, dtype, enabled=dtype is not torch.float32):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False, **options).loss
    loss.backward()
    return [loss.detach(), *checked_gradients(model)]


#: A child process keeps its model here between calls.
_loaded: list[Any] = []


def keep(load: Callable[[], Any]) -> int:
    """Gives the bytes that the model takes."""
    _loaded[:] = [load()]
    return torch.cuda.memory_allocated()


def step_on_kept(tokens: Any) -> list[Any]:
    """Takes and gives arrays, since a pickled tensor would need a connection of its own."""
    return [result.float().cpu().numpy() for result in step(_loaded[0], torch.as_tensor(tokens))]


def peak_within(job: Job, cap: int, is_ours: bool, length: int) -> int | None:
    """Gives None if a step on one row does not fit in ``cap`` bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))
    session.reset_peak_memory(job.device)

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return cap - torch.cuda.memory_reserved(device), cap

    # Unsloth sizes its work by what is free, so it has to see the smaller GPU.
    smaller = mock.patch("torch.cuda.mem_get_info", free_and_total)
    try:
        with smaller, session.enabled(low_memory=True) if is_ours else contextlib.nullcontext():
            step(_loaded[0], torch.randint(job.vocabulary, (1, length)))
        return torch.cuda.max_memory_allocated()
    except RuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
