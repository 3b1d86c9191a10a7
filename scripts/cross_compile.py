#!/usr/bin/env python3
"""Compiles our RoPE kernel for AMD GPUs that are not there, and checks the machine code.

Every variant that the launcher picks for the benchmark's shapes must spill no register, use no scratch
memory, and move its data 128 bits at a time. Exits with 1 if one does not.
"""

from __future__ import annotations

import argparse
import json
import linecache
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Read when Triton is first imported.
os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton
from tqdm import tqdm
from triton.backends.compiler import GPUTarget

from rocm_accel.benchmarks.rope import BATCH, SHAPES, TOKENS
from rocm_accel.files import write_atomically
from rocm_accel.ops.rope.backends.triton_kernel import rope_kernel
from rocm_accel.ops.rope.backends.triton_launch import describe_launch, pointers_of
from rocm_accel.ops.rope.call import RopeCall, RopeForm

WAVE_SIZES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32}
_FORMAT_VERSION = 1
_ACCESS = re.compile(r"\s*((?:global|buffer|flat)_(?:load|store)_\w+)")
_WIDE = ("dwordx4", "b128")
#: The kernel's lines that read tables and bounds, which are a small share of the traffic.
_NOT_DATA = re.compile("_load_table|cu_seqlens|offsets")


def _meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _forward_calls() -> Iterator[tuple[str, RopeCall]]:
    bounds = _meta(33, dtype=torch.int32)
    for heads, width in SHAPES:
        x, angles = _meta(TOKENS, BATCH, heads, width), _meta(TOKENS, width, dtype=torch.float32)
        yield f"sbhd-{heads}x{width}", RopeCall((x,), angles, None, RopeForm("sbhd", width), x.dtype)
        packed = RopeCall((x.flatten(0, 1),), angles, None, RopeForm("thd", width), x.dtype, None, bounds)
        yield f"packed-{heads}x{width}", packed
    q, k = _meta(TOKENS, BATCH, 32, 128), _meta(TOKENS, BATCH, 8, 768)[..., 512:640]
    yield (
        "qkv",
        RopeCall((q, k), _meta(TOKENS, 128, dtype=torch.float32), None, RopeForm("sbhd", 128), q.dtype),
    )
    for name, heads, width, columns in (
        ("transformers", 32, 128, 128),
        ("llama", 32, 64, 64),
        ("gpt-oss", 64, 64, 32),
    ):
        q, k = (_meta(BATCH, TOKENS, count, width).transpose(1, 2) for count in (heads, 8))
        table, form = _meta(1, TOKENS, columns), RopeForm("bhsd", width, per_pair=columns < width)
        yield name, RopeCall((q, k), table, table, form, q.dtype)


#: Lengths, the number of sequences and outer strides are arguments of the kernel, and make no variant.
CALLS = {
    f"{name}-{direction}": call._replace(form=form)
    for name, call in _forward_calls()
    for direction, form in (("forward", call.form), ("backward", call.form.transpose()))
}


def compile_for(call: RopeCall, architecture: str) -> tuple[Any, dict[str, Any]]:
    """By the launcher's own way in, so that Triton specialises the arguments as it would on that GPU."""
    target = GPUTarget("hip", architecture, WAVE_SIZES[architecture])
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(absent_gpu)
    results = tuple(map(call.new_result, call.tensors))
    launch, pointers = describe_launch(call, results, target.warp_size, amd=True), pointers_of(call, results)
    grid = (launch.programs, 1, 1)
    kernel = rope_kernel.warmup(*pointers, **launch.arguments, grid=grid, num_warps=launch.warps)

    types = kernel.src.signature
    values = {**dict(zip(rope_kernel.arg_names, pointers, strict=False)), **launch.arguments}
    description = {
        **{"format_version": _FORMAT_VERSION, "kernel": kernel.metadata.name, "architecture": architecture},
        **{"grid": grid, "threads": launch.warps * target.warp_size, "shared_bytes": kernel.metadata.shared},
        "arguments": [
            {"name": name, "type": types[name], **_describe(values[name])}
            for name in rope_kernel.arg_names
            if types[name] != "constexpr"
        ],
        "constants": {name: values[name] for name in rope_kernel.arg_names if types[name] == "constexpr"},
    }
    return kernel, description


def _describe(value: Any) -> dict[str, Any]:
    return {"shape": value.shape, "strides": value.stride()} if torch.is_tensor(value) else {"value": value}


def faults_of(assembly: str) -> list[str]:
    faults = []
    for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        if (found := re.findall(rf"\.{field}:\s+(\d+)", assembly)) != ["0"]:
            faults.append(f"{field} is {', '.join(found) or 'not stated'}")
    accesses = list(_data_accesses(assembly))
    stores = sum("store" in name for name in accesses)
    if not 0 < stores == len(accesses) - stores:
        faults.append(f"{len(accesses) - stores} loads of its data were found, and {stores} stores")
    if narrow := sorted({name for name in accesses if not name.endswith(_WIDE)}):
        faults.append(f"narrow data accesses: {', '.join(narrow)}")
    return faults


def _data_accesses(assembly: str) -> Iterator[str]:
    """Each ``.loc`` names the source lines that the next instructions come from, the outermost last.

    A load merged from two lines has none. Were it one of the data's, the counts would not agree.
    """
    source, origin = rope_kernel.fn.__code__.co_filename, ""
    for line in assembly.splitlines():
        if line.lstrip().startswith(".loc"):
            *_, number = 0, *re.findall(rf"{Path(source).name}:(\d+)", line)
            origin = linecache.getline(source, int(number))
        elif (access := _ACCESS.match(line)) and (
            "store" in line or (origin and not _NOT_DATA.search(origin))
        ):
            yield access[1]


def _check(name: str, architecture: str, out: Path | None) -> list[str]:
    kernel, description = compile_for(CALLS[name], architecture)
    if out is not None:
        write_atomically(out / architecture / f"{name}.hsaco", kernel.asm["hsaco"])
        write_atomically(out / architecture / f"{name}.json", json.dumps(description, indent=2))
    faults = faults_of(kernel.asm["amdgcn"])
    return [f"{architecture} {name}: {fault}" for fault in faults]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help="only those whose names start so")
    parser.add_argument("--arch", action="append", choices=WAVE_SIZES, help="only this one; may be repeated")
    text = "keep each code object there, with a JSON of its arguments, constants and grid"
    parser.add_argument("--out", type=Path, metavar="DIR", help=text)
    arguments = parser.parse_args()
    names = [name for name in CALLS if name.startswith(tuple(arguments.variants) or "")]
    if not names:
        parser.error(f"the variants are {', '.join(CALLS)}")
    jobs = list(product(names, arguments.arch or WAVE_SIZES, [arguments.out]))
    try:
        with ProcessPoolExecutor(min(os.cpu_count() or 1, len(jobs), 8)) as pool:
            checked = tqdm(
                pool.map(_check, *zip(*jobs, strict=True)), total=len(jobs), leave=False, disable=None
            )
            faults = [fault for found in checked for fault in found]
    except OSError as error:
        parser.error(str(error))
    print(
        "\n".join(faults) or f"{len(jobs)} code objects: no spills, no scratch memory, 128-bit data accesses"
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
