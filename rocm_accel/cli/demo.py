"""``rocm-accel demo``: the same training and generation, stock and then enabled."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from rocm_accel import report
from rocm_accel.cli.errors import UsageError
from rocm_accel.measuring import session
from rocm_accel.reporting.text_table import format_table

_NEW_TOKENS = 24
_LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_COUNTS_UP_TO = 128
_SENTENCES = (
    "The harbour was quiet before dawn, and the fishing boats waited for the tide to turn.",
    "To bake bread you need flour, water, salt and yeast, and more patience than anything else.",
    "A prime number has exactly two divisors: one, and the number itself.",
)


class _Job(NamedTuple):
    title: str
    load: Callable[[], Any]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    steps: int
    documents: list[list[int]]
    prompts: list[list[int]]


class _Outcome(NamedTuple):
    losses: Tensor
    tokens: Tensor
    training_seconds: float
    generation_seconds: float
    peak_memory: int | None
    #: A forward pass leaves this many bytes for its backward, the weights apart.
    activations: int


def run(arguments: argparse.Namespace) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = session.best_device()
    job = _toy_job(device) if arguments.model is None else _checkpoint_job(arguments.model, device)
    print(f"{job.title}, in {session.best_dtype(device)} on {session.describe(device)}")
    print(
        f"{job.steps} training steps on packed documents, then {_NEW_TOKENS} tokens for left-padded prompts\n"
    )

    with tqdm(total=2 * (job.steps + 1), desc="stock", leave=False, disable=None) as progress:
        stock = _perform(job, device, progress.update)
        progress.set_description("enabled")
        with session.enabled():
            ours = _perform(job, device, progress.update)
            routing = report()

    loss_gap = float((ours.losses - stock.losses).abs().max())
    same_tokens = int((ours.tokens == stock.tokens).sum())
    print(format_table(("", "stock", "enabled", "comparison"), _rows(stock, ours, loss_gap, same_tokens)))
    print(f"\n{routing}")
    if device.type == "cpu":
        print("\nOn a CPU this shows routing, equal results and the memory saved. The speed-up needs a GPU.")
    # In bf16 a near tie may pick another token, so only the loss is held to a bound there.
    tokens_agree = same_tokens == stock.tokens.numel() or device.type != "cpu"
    return 0 if tokens_agree and loss_gap <= _LOSS_TOLERANCE[session.best_dtype(device)] else 1


def _rows(stock: _Outcome, ours: _Outcome, loss_gap: float, same_tokens: int) -> list[tuple[str, ...]]:
    def timed(label: str, before: float, after: float) -> tuple[str, ...]:
        return label, *map(session.format_seconds, (before, after)), f"{before / after:.2f} x the speed"

    def sized(label: str, before: int | None, after: int | None) -> tuple[str, ...]:
        share = f"{after / before:.0%} of the memory" if before and after else ""
        return label, *map(session.format_memory, (before, after)), share

    def loss(label: str, step: int, remark: str = "") -> tuple[str, ...]:
        return label, f"{stock.losses[step]:.5f}", f"{ours.losses[step]:.5f}", remark

    total = stock.tokens.numel()
    return [
        loss("first loss", 0),
        loss("last loss", -1, f"at most {loss_gap:.1e} apart at any step"),
        ("new tokens", str(total), str(total), f"{same_tokens} of {total} the same"),
        timed("training", stock.training_seconds, ours.training_seconds),
        timed("generation", stock.generation_seconds, ours.generation_seconds),
        sized("kept for the backward", stock.activations, ours.activations),
        sized("peak GPU memory", stock.peak_memory, ours.peak_memory),
    ]


def _perform(job: _Job, device: torch.device, advance: Callable[[], object]) -> _Outcome:
    gc.collect()
    session.reset_peak_memory(device)
    torch.manual_seed(0)
    # Evaluation mode turns dropout off, which would make the two runs differ by chance.
    model = job.load().to(device).eval()
    optimizer = job.optimizer(model.parameters())
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in job.documents])
    batch = {name: tensor.to(device) for name, tensor in packed.items()}
    width = max(map(len, job.prompts))
    prompts = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in job.prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in job.prompts], device=device)
    losses, generated = [], []

    def forward() -> Tensor:
        return model(**batch, use_cache=False).loss

    def backward() -> Tensor:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        return loss.detach()

    def train() -> None:
        for _ in range(job.steps):
            losses.append(backward())
            optimizer.step()
            advance()

    def generate() -> None:
        options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
        generated.append(model.generate(prompts, attention_mask=mask, pad_token_id=0, **options))

    # Kernels are compiled and vetted on first use, which is not what the times are about.
    backward()
    generate()
    seconds = [session.wall_seconds(work, device) for work in (train, generate)]
    advance()
    memory = session.peak_memory(device)
    results = torch.stack(losses).cpu(), generated[-1][:, width:].cpu()
    return _Outcome(*results, seconds[0], seconds[1], memory, _activation_bytes(model, forward))


def _activation_bytes(model: torch.nn.Module, forward: Callable[[], Tensor]) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def _toy_job(device: torch.device) -> _Job:
    """The Llama learns to count, so that its generated tokens are not ties."""
    if device.type == "cuda":
        width, layers, vocabulary, lengths = 1024, 8, 32000, [768, 256, 1280, 512] * 3
    else:
        width, layers, vocabulary, lengths = 128, 2, 1024, [96, 40, 184] * 3
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=(4 if device.type == "cuda" else 2) * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        eos_token_id=None,
    )

    def counting(start: int, length: int) -> list[int]:
        return [(start + step) % _COUNTS_UP_TO for step in range(length)]

    return _Job(
        f"A random Llama of {layers} layers and width {width}",
        lambda: transformers.LlamaForCausalLM(config).to(session.best_dtype(device)),
        lambda parameters: torch.optim.AdamW(parameters, lr=0.2 / width),
        20,
        [counting(17 * number, length) for number, length in enumerate(lengths)],
        [counting(5, 12), counting(60, 7)],
    )


def _checkpoint_job(name: str, device: torch.device) -> _Job:
    def load(loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(name, trust_remote_code=False, **options)
        except Exception as error:
            raise UsageError(f"cannot load {name!r}: {str(error).strip().splitlines()[0]}") from None

    load(transformers.AutoConfig)
    tokenizer = load(transformers.AutoTokenizer)
    sentences = [tokenizer(sentence)["input_ids"] for sentence in _SENTENCES]
    # A GPU needs this many tokens to gain from dropping the mask.
    repeats = 32 if device.type == "cuda" else 1
    return _Job(
        name,
        lambda: load(transformers.AutoModelForCausalLM, dtype=session.best_dtype(device)),
        lambda parameters: torch.optim.SGD(parameters, lr=1e-4),
        4,
        [sentence * repeats for sentence in sentences] * 4,
        [sentence[: 9 - 2 * number] for number, sentence in enumerate(sentences)],
    )
