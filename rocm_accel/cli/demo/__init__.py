"""``rocm-accel demo``: the same LoRA, full fine-tuning and generation, stock and then enabled."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
import transformers
from tqdm import tqdm

from rocm_accel import report
from rocm_accel.cli.demo import jobs, runs, verdicts
from rocm_accel.cli.demo.jobs import Job
from rocm_accel.cli.demo.verdicts import Row, Verdict
from rocm_accel.measuring import session
from rocm_accel.reporting.text_table import format_table


def run(arguments: argparse.Namespace) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = session.best_device()
    dtype = session.best_dtype(device)
    job = jobs.toy(device) if arguments.model is None else jobs.checkpoint(arguments.model, device)
    print(f"{job.title}, in {dtype} on {session.describe(device)}")
    print("It trains on packed documents. The fully tuned model then continues left-padded prompts.\n")

    with tqdm(
        total=2 * (job.lora.steps + job.full.steps + 1), desc="stock", leave=False, disable=None
    ) as bar:
        try:
            stock_lora = _train_adapters(job, device, bar.update)
        except jobs.NoAdapters as why:
            stock_lora = None
            bar.write(f"LoRA was left out, because {why}\n")
            bar.update(2 * job.lora.steps)
        stock_full, stock_text = _train_and_generate(job, device, bar.update)
        bar.set_description("enabled")
        parts: dict[str, Verdict] = {}
        with session.enabled():
            if stock_lora is not None:
                lora = _train_adapters(job, device, bar.update)
                parts[f"LoRA, {job.lora.steps} steps"] = verdicts.on_training(stock_lora, lora, dtype)
            full, text = _train_and_generate(job, device, bar.update)
            routing = report()

    parts[f"Full fine-tuning, {job.full.steps} steps"] = verdicts.on_training(stock_full, full, dtype)
    parts[f"generate, {job.new_tokens} tokens a row"] = verdicts.on_generation(stock_text, text, dtype)
    print(format_table(("", "stock", "enabled", "comparison"), _rows(parts)))
    print(f"\n{routing}")
    if device.type == "cpu":
        print("\nOn a CPU this shows routing, equal results and the memory saved. The speed-up needs a GPU.")
    return 0 if all(verdict.agree for verdict in parts.values()) else 1


def _train_adapters(job: Job, device: torch.device, advance: Callable[[], object]) -> runs.Training:
    model = runs.fresh_model(partial(jobs.with_adapters, job.load), device)
    return runs.train(model, job, job.lora, advance)


def _train_and_generate(
    job: Job, device: torch.device, advance: Callable[[], object]
) -> tuple[runs.Training, runs.Generation]:
    model = runs.fresh_model(job.load, device)
    results = runs.train(model, job, job.full, advance), runs.generate(model, job)
    advance()
    return results


def _rows(parts: dict[str, Verdict]) -> list[Row]:
    rows: list[Row] = []
    for title, verdict in parts.items():
        rows.append((title, "", "", "results agree" if verdict.agree else "RESULTS DIFFER"))
        rows += [(f"  {label}", stock, ours, remark) for label, stock, ours, remark in verdict.rows]
    return rows
