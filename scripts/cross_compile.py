#!/usr/bin/env python3
"""Compiles every op's Triton kernels for AMD GPUs that are not there, and checks the machine code.

The kernels are found by running each op's ``COMPILED`` cases on meta tensors, forward and backward. Each must
fit the GPU's threads and shared memory. Unless its case is named "extreme ...", it must also spill no
register, use no scratch memory and, where the op defines ``SMALL_TRAFFIC``, move its other data 128 bits at
a time. On gfx942 and gfx950, a matrix product must move more than two bytes at a time through shared memory.
Exits with 1 if one does not.
"""

from __future__ import annotations

import argparse
import json
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

# Read when Triton is first imported.
os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton
from tqdm import tqdm
from triton.backends.compiler import GPUTarget

from rocm_accel import registry
from rocm_accel.libraries import triton_runtime
from rocm_accel.libraries.tile import Tiles
from rocm_accel.libraries.triton_runtime import Pointers, Target
from rocm_accel.routing.samples import Case, Inputs, ModelShape
from rocm_accel.system.bounded_cache import BoundedCache
from rocm_accel.system.files import write_atomically

#: An MI250X's die, MI300X, MI355X, RX 7900 XTX and RX 9070 XT. On the last two, HIP counts pairs of units.
TARGETS = {
    target.architecture: target
    for target in (
        Target("gfx90a", 64, 110),
        Target("gfx942", 64, 304),
        Target("gfx950", 64, 256),
        Target("gfx1100", 32, 48),
        Target("gfx1201", 32, 32),
    )
}
_SHARED_BYTES = dict.fromkeys(TARGETS, 64 * 1024) | {"gfx950": 160 * 1024}
_TOKENS = 8192
_FORMAT_VERSION = 1
_ACCESS = re.compile(r"\s*((?:global|buffer|flat)_(?:load|store)_\w+)")
_WIDE = ("dwordx4", "b128")
#: Only for these can Triton transpose an operand without moving its elements one by one.
_TRANSPOSING = ("gfx942", "gfx950")
_NARROW_SHARED = re.compile(r"ds_(read|write)_[biu](8|16)")


class Launch(NamedTuple):
    kernel: Any
    programs: int
    warps: int
    #: All of the kernel's, by name.
    arguments: dict[str, Any]
    options: dict[str, Any]


class MetaInputs(Inputs):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.bfloat16, seed=0)
        self.device = torch.device("meta")

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)


def own_backend(op: str) -> str:
    """Names the back end that launches our kernels."""
    backends = registry.op(op).backends
    return "triton" if "triton" in backends else next(iter(backends))


def cases_of(op: str) -> Mapping[str, Case]:
    cases = registry.cases(op)
    return getattr(cases, "COMPILED", None) or cases.timed(ModelShape())


def tile_choices_of(op: str, case: Case, target: Target) -> list[Tiles]:
    """Each tile that ``tune`` would try in place of a default."""
    if not registry.op(op).tiled_kernels:
        return []
    backend, calls = registry.backend(op, own_backend(op)), case.sample(MetaInputs(), _TOKENS).calls
    with mock.patch.dict(vars(triton_runtime), target=lambda device: target):
        choices = [backend.tile_choices(call.kind(), call.size()) for call in calls]
    return [((kernel, tile),) for each in choices for kernel, tiles in each.items() for tile in tiles[1:]]


def launches_of(op: str, case: Case, target: Target, tiles: Tiles = ()) -> list[Launch]:
    launches = []

    def record(kernel: Any, programs: int, warps: int, example: Pointers, rest: Any, **options: Any) -> Any:
        arguments = dict(zip(kernel.arg_names, example, strict=False))
        arguments |= {name: rest[name] for name in kernel.arg_names[len(example) :]}
        launches.append(Launch(kernel, programs, warps, arguments, options))
        return lambda pointers: None

    # What has been bound is remembered, so this takes a new back end and a new cache.
    backend, sample = type(registry.backend(op, own_backend(op)))(), case.sample(MetaInputs(), _TOKENS)
    backend.tiles = tiles
    with mock.patch.dict(
        vars(triton_runtime),
        bind=record,
        _launchers=BoundedCache(),
        target=lambda device: target,
        refusals=lambda *_: [],
    ):
        for call in sample.calls:
            backend.prepare(call.kind())
        inputs = [x.detach().requires_grad_() for x in sample.inputs.values()]
        outs = sample.run(backend, *inputs)
        if inputs:
            torch.autograd.grad(outs, inputs, [torch.empty_like(out) for out in outs])
    return launches


def compile_for(launch: Launch, target: Target) -> Any:
    """By the launcher's own way in, so that Triton specialises the arguments as it would on that GPU."""
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", target.architecture, target.wave_size),
        get_current_device=lambda: target.architecture,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(absent_gpu)
    grid = (launch.programs, 1, 1)
    options = {**triton_runtime.COMPILER_OPTIONS, **launch.options}
    return launch.kernel.warmup(**launch.arguments, grid=grid, num_warps=launch.warps, **options)


def describe(launch: Launch, compiled: Any, target: Target) -> dict[str, Any]:
    def facts(value: Any) -> dict[str, Any]:
        return (
            {"shape": value.shape, "strides": value.stride()} if torch.is_tensor(value) else {"value": value}
        )

    types, values = compiled.src.signature, launch.arguments
    return {
        "format_version": _FORMAT_VERSION,
        "kernel": compiled.metadata.name,
        "architecture": target.architecture,
        "grid": (launch.programs, 1, 1),
        "threads": launch.warps * target.wave_size,
        "shared_bytes": compiled.metadata.shared,
        "arguments": [
            {"name": name, "type": types[name], **facts(value)}
            for name, value in values.items()
            if types[name] != "constexpr"
        ],
        "constants": {name: value for name, value in values.items() if types[name] == "constexpr"},
    }


def launch_faults(launch: Launch, shared_bytes: int, target: Target) -> Iterator[str]:
    threads = launch.warps * target.wave_size
    if launch.warps > target.max_warps:
        yield f"{threads} threads in a block"
    if launch.programs * threads >= 2**32:
        yield "2^32 threads or more in all"
    if shared_bytes > _SHARED_BYTES[target.architecture]:
        yield f"{shared_bytes} bytes of shared memory"


def spills(assembly: str) -> Iterator[str]:
    for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size"):
        if (found := re.findall(rf"\.{field}:\s+(\d+)", assembly)) != ["0"]:
            yield f"{field} is {', '.join(found) or 'not stated'}"


def access_faults(assembly: str, kernel: Any, small_traffic: str) -> Iterator[str]:
    """Each ``.loc`` names the source lines that the next instructions come from, the outermost last."""
    source, origin, accesses, stores = kernel.fn.__code__.co_filename, "", [], 0
    for line in assembly.splitlines():
        if line.lstrip().startswith(".loc"):
            *_, number = 0, *re.findall(r"\.py:(\d+)", line)
            origin = linecache.getline(source, int(number))
        # A load that was merged from two lines has no origin.
        elif (access := _ACCESS.match(line)) and (origin or "store" in line):
            accesses += [] if re.search(small_traffic, origin) else [access[1]]
            stores += "store" in access[1]
    # All that a reduction stores is small, but every kernel loads data.
    if not (loads := sum("load" in name for name in accesses)) or not stores:
        yield f"{loads} loads of its data were found, and {stores} stores"
    if narrow := sorted({name for name in accesses if not name.endswith(_WIDE)}):
        yield f"narrow data accesses: {', '.join(narrow)}"


def shared_memory_faults(assembly: str) -> Iterator[str]:
    instructions = set(re.findall(r"^\s+(\w+)", assembly, re.MULTILINE))
    shared = sorted(name for name in instructions if name.startswith(("ds_read", "ds_write")))
    if not any(name.startswith("v_mfma") for name in instructions) or not shared:
        yield "its product has no matrix instruction, or no access to shared memory"
    if narrow := [name for name in shared if _NARROW_SHARED.match(name)]:
        yield f"narrow accesses to shared memory: {', '.join(narrow)}"


def check(
    op: str, name: str, architecture: str, out: Path | None, tiles: Tiles = ()
) -> tuple[int, list[str]]:
    """How many code objects one case has, and their faults."""
    target, small_traffic = TARGETS[architecture], getattr(registry.cases(op), "SMALL_TRAFFIC", None)
    launches = launches_of(op, cases_of(op)[name], target, tiles)
    faults = [] if launches else [f"{architecture} {op}, {name}: no kernel was launched"]
    tile_names = [f"{kernel} {tile}" for kernel, tile in tiles]
    for number, launch in enumerate(launches):
        compiled = compile_for(launch, target)
        label = re.sub(r"\W+", "-", " ".join([op, name, str(number), compiled.metadata.name, *tile_names]))
        if out is not None:
            description = json.dumps(describe(launch, compiled, target), indent=2, default=str)
            write_atomically(out / architecture / f"{label}.hsaco", compiled.asm["hsaco"])
            write_atomically(out / architecture / f"{label}.json", description)
        found = [*launch_faults(launch, compiled.metadata.shared, target)]
        if not name.startswith("extreme"):
            found += spills(compiled.asm["amdgcn"])
            found += (
                access_faults(compiled.asm["amdgcn"], launch.kernel, small_traffic) if small_traffic else ()
            )
        if architecture in _TRANSPOSING and "tt.dot" in compiled.asm["ttir"]:
            found += shared_memory_faults(compiled.asm["amdgcn"])
        faults += [f"{architecture} {label}: {fault}" for fault in found]
    return len(launches), faults


def main() -> int:
    ops = [*(op for op in registry.OPS if "triton" in registry.op(op).backends), *registry.STEP_OPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"only these of {', '.join(ops)}")
    parser.add_argument("--arch", action="append", choices=TARGETS, help="only this one; may be repeated")
    text = "keep each code object there, with a JSON of its arguments, constants and grid"
    parser.add_argument("--out", type=Path, metavar="DIR", help=text)
    parser.add_argument("--all-tiles", action="store_true", help="also the tiles that tune tries")
    arguments = parser.parse_args()
    if not set(arguments.ops) <= set(ops):
        parser.error(f"the ops are {', '.join(ops)}")
    cases = [(op, name) for op in arguments.ops or ops for name in cases_of(op)]
    jobs = [
        (op, name, arch, arguments.out, tiles)
        for (op, name), arch in product(cases, arguments.arch or TARGETS)
        for tiles in [(), *(tile_choices_of(op, cases_of(op)[name], TARGETS[arch]) * arguments.all_tiles)]
    ]
    try:
        with ProcessPoolExecutor(min(os.cpu_count() or 1, len(jobs), 8)) as pool:
            results = pool.map(check, *zip(*jobs, strict=True))
            checked = list(tqdm(results, total=len(jobs), leave=False, disable=None))
    except OSError as error:
        parser.error(str(error))
    faults = [fault for _, found in checked for fault in found]
    print("\n".join(faults) or f"{sum(count for count, _ in checked)} code objects, and no fault")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
