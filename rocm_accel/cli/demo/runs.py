"""Training and generating once, with the results and what they cost."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from rocm_accel.cli.demo.jobs import Job, Recipe
from rocm_accel.measuring import session


class Cost(NamedTuple):
    seconds: float
    peak_memory: int | None


class Training(NamedTuple):
    losses: Tensor
    #: A forward pass leaves this many bytes for its backward, the weights apart.
    activations: int
    cost: Cost


class Generation(NamedTuple):
    #: The new tokens go by row and step.
    tokens: Tensor
    #: Each was chosen from these scores, which go by row, step and token.
    scores: Tensor
    cost: Cost


def fresh_model(load: Callable[[], Any], device: torch.device) -> Any:
    # An earlier model may wait in a cycle of references, and two of them may not fit.
    gc.collect()
    torch.manual_seed(0)
    # Evaluation mode turns dropout off, which would make two runs differ by chance.
    return load().to(device).eval()


def train(model: Any, job: Job, recipe: Recipe, advance: Callable[[], object]) -> Training:
    optimizer = recipe.optimizer([weight for weight in model.parameters() if weight.requires_grad])
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in job.documents])
    batch = {name: tensor.to(model.device) for name, tensor in packed.items()}
    losses = []

    def forward() -> Tensor:
        return model(**batch, use_cache=False).loss

    def backward() -> Tensor:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        return loss.detach()

    def steps() -> None:
        for _ in range(recipe.steps):
            losses.append(backward())
            optimizer.step()
            advance()

    cost = _cost(steps, backward, model.device)
    # The gradients would count towards the memory of whatever the model does next.
    optimizer.zero_grad()
    return Training(torch.stack(losses).cpu(), _activation_bytes(model, forward), cost)


def generate(model: Any, job: Job) -> Generation:
    width, device = max(map(len, job.prompts)), model.device
    prompts = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in job.prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in job.prompts], device=device)
    options = {"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens, "do_sample": False}
    options |= {"output_scores": True, "return_dict_in_generate": True, "num_beams": 1}
    outputs: list[Any] = []

    def call() -> Any:
        return model.generate(prompts, attention_mask=mask, pad_token_id=0, **options)

    cost = _cost(lambda: outputs.append(call()), call, device)
    return Generation(outputs[0].sequences[:, width:].cpu(), torch.stack(outputs[0].scores, 1).cpu(), cost)


def _cost(work: Callable[[], object], warm_up: Callable[[], object], device: torch.device) -> Cost:
    # Kernels are compiled and vetted on first use, which is not what the figures are about.
    warm_up()
    gc.collect()
    session.reset_peak_memory(device)
    return Cost(session.wall_seconds(work, device), session.peak_memory(device))


def _activation_bytes(model: torch.nn.Module, forward: Callable[[], Tensor]) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)
