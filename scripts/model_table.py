#!/usr/bin/env python
"""Writes the table in docs/models.md, by running one training step of a tiny copy of each model."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

# This is read when Triton is first imported.
os.environ["TRITON_INTERPRET"] = "1"

import torch
import transformers

import rocm_accel

OPS = ("attention", "rope", "norm", "glu", "experts", "conv", "loss")
#: The name that the table shows for each model type.
MODELS = {
    "llama": "Llama 2 and 3",
    "llama4_text": "Llama 4",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2 and 2.5",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5_text": "Qwen3.5",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "gemma4_text": "Gemma 4",
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "DeepSeek V2",
    "deepseek_v3": "DeepSeek V3",
    "deepseek_v4": "DeepSeek V4",
    "kimi_linear": "Kimi Linear",
    "glm4": "GLM-4",
    "glm4_moe": "GLM-4.5",
    "glm_moe_dsa": "GLM-5",
    "phi3": "Phi-3 and 4",
    "olmo2": "OLMo 2",
    "granite": "Granite",
    "smollm3": "SmolLM3",
    "cohere2": "Command A",
    "gpt_neox": "GPT-NeoX, Pythia",
    "gpt2": "GPT-2",
    "bloom": "BLOOM",
}
#: The size that each of these fields gets, in the configs that have it.
SIZES = {
    64: "vocab_size hidden_size n_embd",
    32: "intermediate_size intermediate_size_mlp moe_intermediate_size",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads num_key_value_heads n_head num_experts num_local_experts n_routed_experts "
    "attention_chunk_size",
    2: "num_hidden_layers n_layer depth num_experts_per_tok num_experts_per_token eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
#: These models need more than those sizes, to have each of their kinds of layer among two.
CHANGES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _HYBRID,
    "kimi_linear": {**_HYBRID, "mlp_layer_types": ["dense", "sparse"]},
    "gemma4_text": {"vocab_size_per_layer_input": 64},
    "deepseek_v4": {"partial_rotary_factor": 0.5, "o_groups": 2, "o_lora_rank": 16},
    "glm_moe_dsa": {"mlp_layer_types": ["dense", "sparse"]},
}
PAGE = Path(__file__).parent.parent / "docs/models.md"
#: The script replaces only the text between these two lines of the page.
START, END = "<!-- scripts/model_table.py writes from here -->", "<!-- to here -->"


def tiny(config: Any) -> dict[str, Any]:
    fields = config.to_dict()
    return {name: size for size, names in SIZES.items() for name in names.split() if name in fields}


def build(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    parts = {
        name: tiny(getattr(default, name))
        for name in {"text_config", "vision_config"} & {*default.sub_configs}
    }
    config = transformers.AutoConfig.for_model(
        model_type, **parts or tiny(default) | CHANGES.get(model_type, {})
    )
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText if parts else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def step(model: Any) -> list[torch.Tensor]:
    tokens = torch.randint(3, 64, (2, 10), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(10) < torch.tensor([[10], [6]])
    loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100), use_cache=False).loss
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def counts() -> Counter[tuple[str, str, str]]:
    rows = rocm_accel.report().to_dict()["routes"]
    return Counter({(row["op"], row["backend"], "; ".join(row["reasons"])): row["calls"] for row in rows})


def routes_of(model_type: str) -> list[tuple[str, str, str]]:
    routes = checked_routes(model_type, torch.float32, (1e-4, 1e-5))
    if any((op, backend) == ("attention", "host") and "triton" in why for op, backend, why in routes):
        # A GPU would give these calls to our own kernel, which takes only half precision.
        in_half = checked_routes(model_type, torch.float16, (1e-2, 1e-3), attention="triton")
        routes = [x for x in routes if x[0] != "attention"] + [x for x in in_half if x[0] == "attention"]
    return routes


def checked_routes(
    model_type: str, dtype: torch.dtype, tolerances: tuple[float, float], attention: str | None = None
) -> list[tuple[str, str, str]]:
    stock, before = step(build(model_type).to(dtype)), counts()
    rocm_accel.enable(anywhere=True, attention=attention)
    torch.testing.assert_close(
        step(build(model_type).to(dtype)), stock, rtol=tolerances[0], atol=tolerances[1]
    )
    rocm_accel.disable()
    return list(counts() - before)


def section(model_types: list[str]) -> str:
    table = [f"| Model | {' | '.join(f'`{op}`' for op in OPS)} |", "|---" * (len(OPS) + 1) + "|"]
    causes = []
    for model_type in model_types:
        name, routes = MODELS.get(model_type, model_type), routes_of(model_type)
        cells = []
        for op in OPS:
            places = {"host" if backend == "host" else "yes" for its_op, backend, _ in routes if its_op == op}
            cells.append("partly" if len(places) > 1 else next(iter(places), "-"))
        table.append(f"| {name} | {' | '.join(cells)} |")
        left = [(op, reason) for op, backend, reason in routes if backend == "host" and op in OPS]
        causes += [f"- **{name}**, `{op}`. {reason}." for op, reason in left]
    wrapped = (textwrap.fill(cause, 110, subsequent_indent="  ") for cause in causes)
    source = f"These results are from transformers {transformers.__version__}."
    return "\n".join((*table, "", *wrapped, "", source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="print the table for these model types instead")
    if types := parser.parse_args().types:
        print(section(types))
    else:
        before, rest = PAGE.read_text().split(START)
        _, after = rest.split(END)
        PAGE.write_text(f"{before}{START}\n\n{section(list(MODELS))}\n\n{END}{after}")


if __name__ == "__main__":
    main()
