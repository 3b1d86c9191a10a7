"""Turning the library on and off, and asking what it did."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path

from rocm_accel import registry
from rocm_accel.adapters.base import Adapter
from rocm_accel.adapters.checkpointing import checkpoints
from rocm_accel.reporting.report import Report, save_for_rank
from rocm_accel.routing import counts, router
from rocm_accel.settings import Settings, read_switch, report_destination, resolve
from rocm_accel.system import torch_internals
from rocm_accel.system.process_hooks import at_exit

ADAPTERS: dict[str, Adapter] = {name: pkgutil.resolve_name(path)() for name, path in registry.HOSTS.items()}


def enable(
    hosts: str | Iterable[str] | None = None,
    *,
    anywhere: bool | None = None,
    strict: bool | None = None,
    unpad: bool | None = None,
    low_memory: bool | None = None,
    rope: str | None = None,
    attention: str | None = None,
    norm: str | None = None,
    glu: str | None = None,
    loss: str | None = None,
    experts: str | None = None,
    lora: str | None = None,
    conv: str | None = None,
    decode: str | None = None,
    **other_ops: str | None,
) -> Report:
    """Move the hosts' hot operations onto the fastest kernels that are right on this GPU.

    Works before or after a host is imported, and may be called again with other options.
    An argument left out takes its ``ROCM_ACCEL_*`` variable, then its default.

    Each op takes the back ends to try, in order and comma-separated, such as ``"aiter,triton"``. ``"host"``
    leaves the op alone. The default is every back end that is safe to choose unasked.

    Args:
        hosts: The libraries to patch. Default: all of them.
        anywhere: Route NVIDIA and CPU tensors too. Default: AMD GPUs only.
        strict: Raise ``RuntimeError`` where no back end can serve a call. Default: run the host's code.
        unpad: Run a transformers model on the real tokens of a padded batch only. Outputs at padded
            positions are then not the host's. Default: off.
        low_memory: Train a transformers model in less GPU memory, with the same results. Checkpointed inputs
            wait in pinned host memory, and a step may take longer. Default: off.
        rope: The back ends for rotary position embeddings.
        attention: The back ends for attention.
        norm: The back ends for RMSNorm.
        glu: The back ends for the activation and product of a gated MLP.
        loss: The back ends for a language model's head with its cross-entropy.
        experts: The back ends for the experts of a mixture of experts.
        lora: The back ends for the LoRA layers of PEFT.
        conv: The back ends for the causal convolution of hybrid models, such as Qwen3.5.
        decode: ``"graph"`` replays the one-token steps of ``generate`` as a graph.
        **other_ops: The same for an op that an extension has added.

    Raises:
        ValueError: A setting is invalid. Nothing has changed.
    """
    if read_switch("ROCM_ACCEL") is False:
        _restore("ROCM_ACCEL is off")
        return report()
    ops = {"rope": rope, "attention": attention, "norm": norm, "glu": glu, "loss": loss, "experts": experts}
    ops |= {"lora": lora, "conv": conv, "decode": decode}
    named = {op: order for op, order in ops.items() if order is not None}
    settings = resolve(
        hosts, anywhere=anywhere, strict=strict, unpad=unpad, low_memory=low_memory, **named, **other_ops
    )
    destination = report_destination()
    apply(settings)
    at_exit("report", functools.partial(_report_at_exit, destination, os.getpid()) if destination else None)
    return report()


def disable() -> None:
    """Restore everything that is still ours. Other libraries' patches stay, and so do the counts."""
    apply(None)


def report() -> Report:
    """Say what is patched, which back end served how many calls, and why the others did not."""
    hosts = {name: adapter.status() for name, adapter in ADAPTERS.items()}
    return Report(hosts, counts.snapshot(), counts.remedies(), torch_internals.notes())


def apply(settings: Settings | None) -> None:
    router.configure(settings)
    checkpoints.follow(settings, apply)
    if settings is None:
        _restore("disable() was called")
        return
    for adapter in ADAPTERS.values():
        adapter.apply(settings)


def _restore(why: str) -> None:
    for adapter in ADAPTERS.values():
        adapter.remove(why)


def _report_at_exit(destination: Path | bool, enabled_in: int) -> None:
    # Data loaders fork many workers that run no model.
    if os.getpid() != enabled_in and not counts.snapshot():
        return
    if not isinstance(destination, Path):
        print(report(), file=sys.stderr)
        return
    try:
        save_for_rank(report(), destination)
    except OSError as error:
        print(f"rocm_accel could not write {destination}: {error}\n{report()}", file=sys.stderr)
