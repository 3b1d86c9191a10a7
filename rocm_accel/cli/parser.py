"""The commands' arguments and help."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from rocm_accel import registry
from rocm_accel.version import __version__

_MODEL = "this transformers model, on the Hub or in a folder, from its config alone"
Parser = argparse.ArgumentParser

#: Each architecture's GPUs are sold under these names.
_GPUS = {
    "gfx90a": ("mi200", "mi210", "mi250", "mi250x"),
    "gfx942": ("mi300", "mi300a", "mi300x", "mi308x", "mi325", "mi325x"),
    "gfx950": ("mi350", "mi350x", "mi355", "mi355x"),
    "gfx1100": ("rx7900gre", "rx7900xt", "rx7900xtx", "w7800", "w7900"),
    "gfx1101": ("rx7700xt", "rx7800xt", "w7700"),
    "gfx1151": ("8050s", "8060s"),
    "gfx1200": ("rx9060", "rx9060xt"),
    "gfx1201": ("rx9070", "rx9070xt", "r9700"),
}


def make_parser() -> Parser:
    parser = Parser(
        prog="rocm-accel",
        description="Faster transformer layers on AMD GPUs.",
        epilog="On a new machine: doctor, warmup, verify, tune, then run. A mistake exits with 2.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> Parser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name not in ("run", "demo", "patch"):
            command.add_argument("--json", action="store_true", help="print JSON, not a table")
        return command

    _doctor(add("doctor", "say what would run on this machine, what is wrong with it, and how to mend that"))
    _warmup(add("warmup", "build AITER's modules and fill the caches, so that no job waits for them"))
    _verify(add("verify", "check every usable back end against float64, and bar it from what it fails"))
    _tune(add("tune", "time the back ends, their tiles and the host's code, and write a plan of the fastest"))
    _run(add("run", "run an unchanged program enabled, workers included, and print the report at its end"))
    _demo(add("demo", "run LoRA, full fine-tuning and generate on a small model, stock and then enabled"))
    _bench(add("bench", "time our kernels beside the installed peers and a device copy"))
    _patch(add("patch", "put the same dispatch into a host's own source, with no need for this package"))
    return parser


def chosen_backends(op: str, named: list[str] | None) -> list[str]:
    return [name for name in registry.op(op).backends if (name in named if named else name != "hub")]


def _doctor(parser: Parser) -> None:
    parser.epilog = "Exits with 1 if it finds a problem. Advice does not count as one."
    parser.add_argument("--model", metavar="NAME", help=f"say what would be routed for {_MODEL}")


def _warmup(parser: Parser) -> None:
    parser.epilog = (
        "A first build can take hours. ROCM_ACCEL_BUILD_TIMEOUT bounds each step. Exits with 1 if one fails."
    )
    parser.add_argument(
        "--arch", type=_architecture, help="only build, for this GPU (mi300x or gfx942, say); needs no GPU"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=(*registry.OPS, "float16", "bfloat16", "dropout", "deterministic"),
        metavar="WHAT",
        help="build nothing for: %(choices)s; may be repeated",
    )
    _add_models(parser, "fill the caches for")


def _verify(parser: Parser) -> None:
    parser.epilog = (
        "A later pass clears a stored failure. Exits with 1 if a row fails, if a usable back end passes "
        "none, or if none could run."
    )
    _add_backends(parser, registry.all_ops())
    parser.add_argument("--small", action="store_true", help="leave out the training sizes")
    text = "how many rows to run at once (default: as many as the cores and the GPU's free memory allow)"
    parser.add_argument("--jobs", type=_count, metavar="N", help=text)
    _add_timeout(parser, "row")
    _add_out(parser, "rocm-accel-verify.json", "the report, which holds no user name or home path")


def _tune(parser: Parser) -> None:
    parser.epilog = (
        "Use the plan with ROCM_ACCEL_PLAN=FILE. Exits with 1 if a case fails, or if none could run."
    )
    _add_models(parser, "time the calls of")
    _add_backends(parser, registry.OPS)
    parser.add_argument("--small", action="store_true", help="use tiny sizes, as is always done on a CPU")
    _add_timeout(parser, "case")
    _add_out(parser, "rocm-accel-plan.json", "the plan")


def _run(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | command) [arguments ...]"
    parser.epilog = "An option left out takes its ROCM_ACCEL_* variable. Exits as the program does."
    parser.add_argument("--anywhere", action="store_true", help="route NVIDIA and CPU tensors too")
    parser.add_argument("--strict", action="store_true", help="raise where no back end can serve a call")
    parser.add_argument("--unpad", action="store_true", help="do no work on the padding of a batch")
    parser.add_argument("--low-memory", action="store_true", help="train in less GPU memory")
    parser.add_argument("--hosts", metavar="LIST", help="the libraries to patch, comma-separated")
    for op in registry.all_ops():
        parser.add_argument(f"--{op}", metavar="LIST", help=f"the {op} back ends to try, or host")
    parser.add_argument("--plan", type=Path, metavar="FILE", help="a plan written by tune")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the report there, as JSON")
    parser.add_argument("--json", action="store_true", help="print the report as JSON; it goes to stderr")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _demo(parser: Parser) -> None:
    parser.epilog = "LoRA is left out unless PEFT is installed. Exits with 1 if results differ."
    parser.add_argument("--model", metavar="NAME", help="a causal language model on the Hub or in a folder")


def _bench(parser: Parser) -> None:
    parser.epilog = "Exits with 1 if a result of ours is wrong."
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="the cases to run, or prefixes of their names"
    )
    parser.add_argument(
        "--exact", action="store_true", help="take each CASE as a whole name, not as a prefix"
    )
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, as is always done on a CPU")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a chart: .svg, .png or .pdf")


def _patch(parser: Parser) -> None:
    parser.epilog = "Exits with 1 if the tree is refused, and then changes nothing."
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="list the series and the versions that they fit")
    show = actions.add_parser("show", help="print a series, as git am reads it")
    show.add_argument("host", metavar="HOST", help="transformer_engine, apex or transformers")
    for name, summary in (
        ("check", "say what apply would do"),
        ("apply", "apply the host's series, all or nothing"),
        ("revert", "take the series out again, all or nothing"),
    ):
        actions.add_parser(name, help=summary, description=summary).add_argument(
            "target", metavar="TARGET", help="a host's name for its installed package, or a folder"
        )


def _add_models(parser: Parser, purpose: str) -> None:
    text = f"{purpose} {_MODEL}; may be repeated (default: a Llama with heads of 128)"
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help=text)
    text = "the dtype that you run in (default on a GPU: float16 if the config says so, or else bfloat16)"
    parser.add_argument("--dtype", type=str.lower, choices=("bfloat16", "float16", "float32"), help=text)


def _add_backends(parser: Parser, ops: Iterable[str]) -> None:
    names = tuple(dict.fromkeys(name for op in ops for name in registry.op(op).backends))
    text = "only this one of %(choices)s; may be repeated (default: all but hub, which downloads)"
    parser.add_argument(
        "--backend", action="append", type=str.lower, choices=names, metavar="NAME", help=text
    )


def _add_timeout(parser: Parser, unit: str) -> None:
    text = f"how long one {unit} may take (default: %(default).0f)"
    parser.add_argument("--timeout", type=_seconds, default=300.0, metavar="SECONDS", help=text)


def _add_out(parser: Parser, default: str, what: str) -> None:
    text = f"where to write {what} (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path(default), metavar="FILE", help=text)


def _architecture(text: str) -> str:
    # ROCm's tools print names such as "AMD Instinct MI250X/MI250" and "gfx942:sramecc+:xnack-".
    name = re.sub(
        r"amd|instinct|radeon|\b(pro|ai|vf|oam|graphics)\b|/\s*mi250$|:(sramecc|xnack)[+-]|[\s_-]",
        "",
        text.lower(),
    )
    name = next((architecture for architecture, gpus in _GPUS.items() if name in gpus), name)
    if not re.fullmatch("gfx[0-9a-f]{3,4}", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not one AMD GPU, such as mi300x or gfx942")
    return name


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 99")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds below a million")
    return float(text)
