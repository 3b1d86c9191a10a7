"""``rocm-accel tune``: the fastest of the back ends and the host, by kind of call and size, as a plan."""

from __future__ import annotations

import argparse
import json
import math
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from rocm_accel import plan_file
from rocm_accel.benchmarks import session, workloads
from rocm_accel.benchmarks.workloads import Job
from rocm_accel.child_process import START_SECONDS, Child, ChildFailed, is_out_of_memory
from rocm_accel.cli import errors
from rocm_accel.cli.parser import chosen_backends
from rocm_accel.cli.tune import candidates
from rocm_accel.cli.tune.candidates import Timing
from rocm_accel.plan_file import Choice, Plan
from rocm_accel.reasons import Code, unsupported
from rocm_accel.settings import HOST, PLAN_VARIABLE
from rocm_accel.text_table import format_table

_FORMAT_VERSION = 1
#: Even steady timings differ by this much from one run to the next.
_LEAST_GAIN = 0.015


def run(arguments: argparse.Namespace) -> int:
    errors.check_writable(arguments.out)
    with Child() as child:
        device, machine = child.call(START_SECONDS, session.machine)
        jobs = workloads.list_jobs(child, arguments.model, arguments.small, arguments.dtype)
        timings = {
            job: _time_job(child, job, arguments) for job in tqdm(jobs, "timing", leave=False, disable=None)
        }
        plan = Plan(arguments.out, machine, _choices(timings))
        if plan.choices:
            with errors.writing(plan.path):
                plan_file.write(plan)
        ratios = _time_plan(child, plan, timings, arguments.timeout)

    cases = [_as_data(job, timing, ratios.get(job)) for job, timing in timings.items()]
    results = {"format_version": _FORMAT_VERSION, "device": device, "machine": machine, "cases": cases}
    print(json.dumps(results, indent=2) if arguments.json else _as_text(results))
    if not plan.choices:
        print("rocm-accel: nothing could be timed, so no plan was written", file=sys.stderr)
        return 1
    print(f"\nUse the plan with {PLAN_VARIABLE}={shlex.quote(str(plan.path.absolute()))}", file=sys.stderr)
    for remark in _remarks(timings, ratios):
        print(f"rocm-accel: {remark}", file=sys.stderr)
    return int(_has_failures(timings))


def _time_job(child: Child, job: Job, arguments: argparse.Namespace) -> Timing:
    """Each back end is first tried on its own, so that a crash costs no other its turn."""
    timing, takers = Timing({}, {}, {}, {}), []
    for name in chosen_backends(job.op, arguments.backend):
        try:
            answer = child.call(arguments.timeout, candidates.try_backend, job, name)
        except ChildFailed as failure:
            if is_out_of_memory(failure):
                timing.absent[name] = [unsupported(str(failure))]
            else:
                timing.problems[name] = str(failure)
            continue
        if isinstance(answer, list):
            timing.absent[name] = answer
        else:
            timing = timing._replace(words=answer[0], size=answer[1])
            takers.append(name)
    if not takers:
        return timing
    try:
        timed = child.call(arguments.timeout, candidates.time_candidates, job, takers)
    except ChildFailed as failure:
        return timing._replace(problems=timing.problems | dict.fromkeys(takers, str(failure)))
    problems = timing.problems | timed.problems
    return timed._replace(problems=problems, absent=timing.absent, words=timing.words, size=timing.size)


def _has_failures(timings: dict[Job, Timing]) -> bool:
    """The host's own do not count: it may simply not fit in memory."""
    return any(timing.problems.keys() - {HOST} for timing in timings.values())


def _remarks(timings: dict[Job, Timing], ratios: dict[Job, float | None]) -> Iterator[str]:
    """What makes this plan less than the fastest."""
    absent = {
        (job.op, name): reason
        for job, timing in timings.items()
        for name, reasons in timing.absent.items()
        for reason in reasons
        if reason.code in (Code.NOT_BUILT, Code.FAILED)
    }
    for (op, name), why in absent.items():
        yield f"the {op} back end {name} could not always compete, so tune again once this is mended: {why}"
    if _has_failures(timings):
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


def _winner(rows: list[Timing]) -> str:
    """The fastest, unless its lead over the default may be chance."""
    names = [name for name in rows[0].seconds if all(name in row.seconds for row in rows)]
    totals = {name: sum(row.seconds[name] for row in rows) for name in names}
    best, default = _best(totals) or HOST, rows[0].default
    if default not in totals:
        return best
    noise = math.hypot(*(row.noise[name] for row in rows for name in (best, default)))
    return best if totals[default] - totals[best] > max(2 * noise, _LEAST_GAIN * totals[best]) else default


def _time_plan(
    child: Child, plan: Plan, timings: dict[Job, Timing], seconds: float
) -> dict[Job, float | None]:
    ratios = {}
    for job, timing in tqdm(timings.items(), "checking the plan", leave=False, disable=None):
        try:
            best = _best(timing.seconds)
            ratios[job] = child.call(seconds, candidates.time_plan, job, best, plan) if best else None
        except ChildFailed:
            ratios[job] = None
    return ratios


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


def _as_text(results: dict[str, Any]) -> str:
    by_model = defaultdict(list)
    for case in results["cases"]:
        ranked = sorted(case["seconds"].items(), key=lambda item: item[1])
        times = ", ".join(f"{name} {session.format_seconds(seconds)}" for name, seconds in ranked)
        remarks = [
            times or "no back end takes it",
            *(f"{name}: {why}" for name, why in case["problems"].items()),
        ]
        ratio = f"{case['planned_over_best']:.2f}" if case["planned_over_best"] else "-"
        row = (case["host"], case["op"], case["case"], ratio, "\n".join(filter(None, remarks)))
        by_model[f"{case['model'] or 'A Llama'} in {case['dtype']}"].append(row)
    header = ("host", "op", "case", "plan / best", "candidates, fastest first")
    tables = (
        f"{model} on {results['device']}\n\n{format_table(header, rows)}" for model, rows in by_model.items()
    )
    return "\n\n".join(tables)
