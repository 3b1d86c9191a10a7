"""Argument parsing. A command's module, and with it torch, is imported only when the command runs."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence

from .. import __version__
from ._errors import UsageError

_REMEDIES = {
    "torch": "install the build for your GPU, from https://pytorch.org/get-started/locally/",
    "transformers": "pip install transformers",
}
_PATCH_SUMMARY = "put the same dispatch into a host's own source, with no need for this package"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        for package, remedy in _REMEDIES.items():
            if arguments.command != "patch" and importlib.util.find_spec(package) is None:
                raise UsageError(f"{arguments.command} needs {package}: {remedy}")
        return importlib.import_module(f"{__package__}._{arguments.command}").run(arguments)
    except UsageError as error:
        print(f"rocm-accel: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rocm-accel", description="Faster RoPE and attention on AMD GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train and generate with a small model, stock and then enabled"
    demo = commands.add_parser(
        "demo", help=summary, description=summary, epilog="Exits with 1 if results differ."
    )
    demo.add_argument("--model", metavar="NAME", help="a causal language model on the Hub or in a folder")

    summary = "time our kernels beside the installed peers and a device copy"
    bench = commands.add_parser(
        "bench", help=summary, description=summary, epilog="Exits with 1 if a result of ours is wrong."
    )
    bench.add_argument(
        "cases", nargs="*", metavar="CASE", help="the cases to run, or prefixes of their names"
    )
    bench.add_argument("--list", action="store_true", help="print the names of the cases")
    bench.add_argument("--small", action="store_true", help="use tiny sizes, as is always done on a CPU")
    bench.add_argument("--json", action="store_true", help="print JSON, not a table")

    _add_patch(commands.add_parser("patch", help=_PATCH_SUMMARY, description=_PATCH_SUMMARY))
    return parser


def _add_patch(patch: argparse.ArgumentParser) -> None:
    patch.epilog = "Exits with 1 if the tree is refused, and then changes nothing."
    actions = patch.add_subparsers(dest="action", required=True)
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
