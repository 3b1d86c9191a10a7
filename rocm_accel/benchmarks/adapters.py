"""Steps of LoRA, QLoRA and DPO on Llama 3.1 8B, with checkpointing: stock, Unsloth and ours."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from rocm_accel.benchmarks import adapter_jobs, models
from rocm_accel.benchmarks.adapter_jobs import Job, step
from rocm_accel.benchmarks.comparison import OURS, Cases, Comparison, Setup
from rocm_accel.measuring import session
from rocm_accel.measuring.timing import Contender, Work, relative_error
from rocm_accel.system.child_process import START_SECONDS, Child

_ROWS, _LENGTH, _LONG_ROW = 4, 2048, 32768


def cases(setup: Setup) -> Cases:
    if importlib.util.find_spec("peft") is None:
        return
    yield "lora", partial(_steps, setup, False, _ROWS, _LENGTH)
    if setup.has("bitsandbytes"):
        yield "qlora", partial(_steps, setup, True, _ROWS, _LENGTH)
        yield "long-qlora", partial(_steps, setup, True, 1, _LONG_ROW)
    if setup.device.type == "cuda":
        yield "first-lora-step", partial(_first_step, setup)
    if importlib.util.find_spec("trl") is not None:
        yield "dpo", partial(_dpo, setup)


@functools.cache
def _saved_model(setup: Setup) -> tempfile.TemporaryDirectory[str]:
    """Quantisers and Unsloth load only from a folder. It is removed when the process ends."""
    folder, model = tempfile.TemporaryDirectory(), models.published(setup, "llama-3.1-8b")
    model.config.max_position_embeddings = 2**18
    model.save_pretrained(folder.name)
    models.tokenizer().save_pretrained(folder.name)
    return folder


def job_on_8b(setup: Setup, is_four_bit: bool, longest_row: int) -> Job:
    folder = _saved_model(setup).name
    vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
    return Job(folder, vocabulary, setup.device, setup.dtype, is_four_bit, longest_row)


def _in_fp32(model: Any) -> Any:
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.float()
    return model


def _by_row(model: Any, tokens: Tensor) -> list[Tensor]:
    """The whole batch may not fit in fp32."""
    rows = [[result.cpu() for result in step(model, row[None])] for row in tokens]
    return [torch.stack(results).mean(0) for results in zip(*rows, strict=True)]


def _steps(setup: Setup, is_four_bit: bool, rows: int, length: int) -> Comparison:
    job = job_on_8b(setup, is_four_bit, length)
    tokens = torch.randint(job.vocabulary, (rows, setup.length(length)))
    with ThreadPoolExecutor(1) as meanwhile:
        peers = [_unsloth(job, tokens, meanwhile)] if setup.has("unsloth") and not setup.small else []
        model, short = job.load(), tokens[:, :_LENGTH]
        exact = _by_row(_in_fp32(model), short)
        rounding_error = relative_error(_by_row(model, short), exact)

    def work() -> Work:
        return partial(step, model, tokens)

    contenders = [
        Contender("stock", work, checked=length <= _LENGTH),
        *peers,
        Contender(OURS, work, session.enabled),
        Contender(f"{OURS}, low_memory", work, partial(session.enabled, low_memory=True)),
    ]
    if length <= _LENGTH:
        return Comparison(contenders, "step", exact, rounds=2, samples=3)
    # Attention over a long row does not fit in fp32, so stock's results stand in, with a short row's error.
    expected = _by_row(model, tokens)
    return Comparison(contenders, "step", expected, rounds=1, samples=3, rounding_error=rounding_error)


def _unsloth(job: Job, tokens: Tensor, meanwhile: ThreadPoolExecutor) -> Contender:
    child = Child(adapter_jobs.UNSLOTH_VARIABLES)
    call = partial(child.call, START_SECONDS)
    loading = meanwhile.submit(call, adapter_jobs.keep, job.load_in_unsloth)

    def make_work() -> Work:
        loading.result()
        return lambda: list(map(torch.as_tensor, call(adapter_jobs.step_on_kept, tokens.numpy())))

    weakref.finalize(make_work, child.stop)
    peak = partial(call, session.take_peak_memory, job.device)
    return Contender("Unsloth", make_work, allowed_error=0.25, peak_elsewhere=peak)


def _first_step(setup: Setup) -> Comparison:
    """Each sample is a new process, whose Triton cache is empty."""
    job = job_on_8b(setup, False, _LENGTH)

    def work() -> list[Tensor]:
        with tempfile.TemporaryDirectory() as cache, Child({"TRITON_CACHE_DIR": cache}) as child:
            return [torch.tensor(child.call(START_SECONDS, _time_first_step, setup, job))]

    return Comparison([Contender(OURS, lambda: work, checked=False)], "own", [], rounds=1, samples=2)


def _time_first_step(setup: Setup, job: Job) -> float:
    model = job.load()
    tokens = torch.randint(job.vocabulary, (_ROWS, setup.length(_LENGTH)))
    with session.enabled():
        return session.wall_seconds(partial(step, model, tokens), setup.device)


def _dpo(setup: Setup) -> Comparison:
    """The step is ``DPOTrainer``'s own. Its reference is the same model with the adapters disabled."""
    import datasets
    import trl

    model = job_on_8b(setup, False, _LENGTH).load()
    lengths = torch.tensor([setup.length(n) for n in models.MIXED_LENGTHS], device=setup.device)[:, None]
    place = torch.arange(int(lengths.max()), device=setup.device)
    batch = {
        "input_ids": torch.randint(model.config.vocab_size, (len(lengths), len(place)), device=setup.device),
        "attention_mask": (place < lengths).long(),
        "completion_mask": ((lengths // 2 <= place) & (place < lengths)).long(),
    }

    def work_on(model: Any) -> Work:
        is_cpu, is_mixed = setup.device.type == "cpu", setup.dtype is torch.bfloat16
        options = trl.DPOConfig(_saved_model(setup).name, use_cpu=is_cpu, bf16=is_mixed, report_to=[])
        pairs = datasets.Dataset.from_dict({"prompt": ["a"], "chosen": [" a"], "rejected": [" b"]})
        trainer = trl.DPOTrainer(
            model, args=options, train_dataset=pairs, processing_class=models.tokenizer()
        )

        def work() -> list[Tensor]:
            model.zero_grad()
            with trainer.accelerator.autocast() if model.dtype is setup.dtype else contextlib.nullcontext():
                loss = trainer.compute_loss(model, batch)
            loss.backward()
            return [loss.detach(), *adapter_jobs.checked_gradients(model)]

        return work

    exact = [result.cpu() for result in work_on(_in_fp32(model))()]
    work = work_on(model)
    contenders = [
        Contender("stock", lambda: work),
        Contender(OURS, lambda: work, session.enabled),
        Contender(f"{OURS}, unpad", lambda: work, partial(session.enabled, unpad=True)),
    ]
    return Comparison(contenders, "step", exact, rounds=1, samples=3)
