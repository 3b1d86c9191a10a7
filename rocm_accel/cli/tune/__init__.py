"""``rocm-accel tune``: a plan of the fastest tiles, and then of the fastest back end by kind and size."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import shlex
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from rocm_accel import registry
from rocm_accel.cli import errors
from rocm_accel.cli.parser import chosen_backends
from rocm_accel.cli.tune import candidates
from rocm_accel.cli.tune.candidates import Candidate, Timing
from rocm_accel.libraries.tile import Tile
from rocm_accel.measuring import session, workloads
from rocm_accel.measuring.workloads import Job
from rocm_accel.registry import DIRECT, HOST_BACKEND
from rocm_accel.reporting.reasons import Code, unsupported
from rocm_accel.reporting.text_table import format_table
from rocm_accel.routing import plan_file
from rocm_accel.routing.plan_file import Choice, Kernel, Plan
from rocm_accel.settings import PLAN_VARIABLE
from rocm_accel.system.child_process import START_SECONDS, Child, ChildFailed
from rocm_accel.system.errors import is_out_of_memory

_FORMAT_VERSION = 1
#: Even steady timings differ by this much from one run to the next.
_LEAST_GAIN = 0.015

#: Each kernel has its tiles' timing in every call that runs it, and the tiles by their names.
_Searches = dict[Kernel, tuple[dict[str, Tile], list[Timing]]]


def run(arguments: argparse.Namespace) -> int:
    errors.check_writable(arguments.out)
    with Child() as child:
        device, machine = child.call(START_SECONDS, session.machine)
        jobs = workloads.list_jobs(child, arguments.model, arguments.small, arguments.dtype)
        plan = Plan(arguments.out, machine, ())
        searches = _search_tiles(child, jobs, plan, arguments)
        winners = {kernel: tiles.get(_winner(rows)) for kernel, (tiles, rows) in searches.items()}
        plan = plan._replace(tiles={kernel: tile for kernel, tile in winners.items() if tile})
        timings = {}
        for job in tqdm(jobs, "timing", leave=False, disable=None):
            contenders = {name: Candidate(name, plan) for name in chosen_backends(job.op, arguments.backend)}
            timings[job] = _time_job(child, job, contenders, arguments.timeout)
        plan = plan._replace(choices=_choices(timings))
        if plan.choices:
            with errors.writing(plan.path):
                plan_file.write(plan)
        ratios = {}
        for job, timing in tqdm(timings.items(), "checking the plan", leave=False, disable=None):
            if best := _best(timing.seconds):
                with contextlib.suppress(ChildFailed):
                    ratios[job] = child.call(arguments.timeout, candidates.time_plan, job, best, plan)

    cases = [_as_data(job, timing, ratios.get(job)) for job, timing in timings.items()]
    results = {"format_version": _FORMAT_VERSION, "device": device, "machine": machine, "cases": cases}
    results["tiles"] = [_search_as_data(kernel, rows, plan) for kernel, (_, rows) in searches.items()]
    print(json.dumps(results, indent=2) if arguments.json else _as_text(results))
    if not plan.choices:
        print("rocm-accel: nothing could be timed, so no plan was written", file=sys.stderr)
        return 1
    print(f"\nUse the plan with {PLAN_VARIABLE}={shlex.quote(str(plan.path.absolute()))}", file=sys.stderr)
    # The host's own failures do not count, since it may simply not fit in memory.
    has_failed = any(timing.problems.keys() - {HOST_BACKEND} for timing in timings.values())
    for remark in _remarks(timings, ratios, has_failed):
        print(f"rocm-accel: {remark}", file=sys.stderr)
    return int(has_failed)


def _search_tiles(child: Child, jobs: list[Job], plan: Plan, arguments: argparse.Namespace) -> _Searches:
    """Times one kernel's tiles in whole calls of the op, while its other kernels keep their defaults."""
    searches: _Searches = {}
    for job in tqdm([job for job in jobs if job.host == DIRECT], "tiles", leave=False, disable=None):
        for name in registry.op(job.op).tiled_kernels.keys() & chosen_backends(job.op, arguments.backend):
            # Timing the back end itself will meet any failure again, and report it.
            with contextlib.suppress(ChildFailed):
                choices = child.call(arguments.timeout, candidates.tile_choices, job, name)
                for kernel, tiles in choices.items():
                    contenders = {str(x): Candidate(name, plan._replace(tiles={kernel: x})) for x in tiles}
                    timing = _time_job(child, job, contenders, arguments.timeout, host_competes=False)
                    _, rows = searches.setdefault(kernel, ({str(x): x for x in tiles}, []))
                    rows.append(timing._replace(default=str(tiles[0])))
    return searches


def _time_job(
    child: Child, job: Job, contenders: dict[str, Candidate], seconds: float, host_competes: bool = True
) -> Timing:
    """Each candidate is first tried on its own, so that a crash costs no other its turn."""
    timing, takers = Timing({}, {}, {}, {}), {}
    for name, candidate in contenders.items():
        try:
            answer = child.call(seconds, candidates.try_candidate, job, candidate)
        except ChildFailed as failure:
            if is_out_of_memory(failure):
                timing.absent[name] = [unsupported(str(failure))]
            else:
                timing.problems[name] = str(failure)
            continue
        if isinstance(answer, list):
            timing.absent[name] = answer
        else:
            words = registry.op(job.op).words_of(answer.kinds, answer.baseline)
            # A back end that cuts a call into several has further words for it, and the others accept those.
            words = max(words, timing.words, key=len)
            timing, takers[name] = timing._replace(words=words, size=answer.size), candidate
    if not takers:
        return timing
    try:
        timed = child.call(seconds, candidates.time_candidates, job, takers, host_competes)
    except ChildFailed as failure:
        return timing._replace(problems=timing.problems | dict.fromkeys(takers, str(failure)))
    problems = timing.problems | timed.problems
    return timed._replace(problems=problems, absent=timing.absent, words=timing.words, size=timing.size)


def _remarks(timings: dict[Job, Timing], ratios: dict[Job, float | None], has_failed: bool) -> Iterator[str]:
    """Says what makes this plan less than the fastest."""
    absent = {
        (job.op, name): reason
        for job, timing in timings.items()
        for name, reasons in timing.absent.items()
        for reason in reasons
        if reason.code in (Code.NOT_BUILT, Code.FAILED)
    }
    for (op, name), why in absent.items():
        yield f"the {op} back end {name} could not always compete, so tune again once this is mended: {why}"
    if has_failed:
        yield "some cases failed; rocm-accel verify bars a faulty back end"
    if slow := [ratio for ratio in ratios.values() if ratio and ratio > candidates.MOST_OVER_BEST]:
        yield (
            f"with the plan, {len(slow)} cases were more than 3% slower than their best candidate (at worst "
            f"{max(slow):.2f} x). The GPU may be busy, or the call so small that passing it on shows."
        )


def _choices(timings: dict[Job, Timing]) -> tuple[Choice, ...]:
    """Jobs that the router cannot tell apart get the candidate with the least time over them all."""
    alike: dict[tuple[str, str, frozenset[str], int], list[Timing]] = defaultdict(list)
    for job, timing in timings.items():
        if timing.seconds:
            alike[job.host, job.op, timing.words, timing.size].append(timing)
    return tuple(Choice(*key, _winner(rows)) for key, rows in alike.items())


def _totals(rows: list[Timing]) -> dict[str, float]:
    """Sums the times of each candidate that was right in every call that was tried."""
    rows = [row for row in rows if row.seconds or row.problems] or rows
    names = [name for name in rows[0].seconds if all(name in row.seconds for row in rows)]
    return {name: sum(row.seconds[name] for row in rows) for name in names}


def _winner(rows: list[Timing]) -> str:
    """Gives the fastest, unless its lead over the default may be chance."""
    totals = _totals(rows)
    best, default = _best(totals) or HOST_BACKEND, rows[0].default
    if default not in totals:
        return best
    noise = math.hypot(*(row.noise.get(name, 0) for row in rows for name in (best, default)))
    return best if totals[default] - totals[best] > max(2 * noise, _LEAST_GAIN * totals[best]) else default


def _best(seconds: dict[str, float]) -> str | None:
    return min(seconds, key=seconds.__getitem__, default=None)


def _as_data(job: Job, timing: Timing, ratio: float | None) -> dict[str, Any]:
    return {
        "model": job.model,
        "dtype": str(job.dtype).removeprefix("torch."),
        "host": job.host,
        "op": job.op,
        "case": job.label,
        "seconds": timing.seconds,
        "problems": timing.problems,
        "absent": {name: "; ".join(map(str, reasons)) for name, reasons in timing.absent.items()},
        "best": _best(timing.seconds),
        "planned_over_best": ratio,
    }


def _search_as_data(kernel: Kernel, rows: list[Timing], plan: Plan) -> dict[str, Any]:
    problems = {name: "; ".join(map(str, why)) for row in rows for name, why in row.absent.items()}
    problems |= {name: why for row in rows for name, why in row.problems.items() if name != HOST_BACKEND}
    tile = plan.tiles.get(kernel)
    return {**kernel._asdict(), "seconds": _totals(rows), "problems": problems, "planned": tile and str(tile)}


def _ranking(entry: dict[str, Any], separator: str) -> str:
    ranked = sorted(entry["seconds"].items(), key=lambda item: item[1])
    times = separator.join(f"{name} {session.format_seconds(seconds)}" for name, seconds in ranked)
    problems = (f"{name}: {why}" for name, why in entry["problems"].items())
    return "\n".join([times or "no back end takes it", *problems])


def _as_text(results: dict[str, Any]) -> str:
    by_model = defaultdict(list)
    for case in results["cases"]:
        ratio = f"{case['planned_over_best']:.2f}" if case["planned_over_best"] else "-"
        row = (case["host"], case["op"], case["case"], ratio, _ranking(case, ", "))
        by_model[f"{case['model'] or 'A Llama'} in {case['dtype']}"].append(row)
    header = ("host", "op", "case", "plan / best", "candidates, fastest first")
    tables = [
        f"{model} on {results['device']}\n\n{format_table(header, rows)}" for model, rows in by_model.items()
    ]
    for entry in results["tiles"]:
        title = "{op} on {backend} in {dtype}, {kernel}: ".format(**entry) + (entry["planned"] or "no tile")
        tables.append(title + "\n" + textwrap.indent(_ranking(entry, "\n"), "  "))
    return "\n\n".join(tables)
