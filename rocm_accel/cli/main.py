"""The entry point. A command's module, and with it torch, is imported only when the command runs."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence

from rocm_accel import disable, enable
from rocm_accel.cli.errors import UsageError, settings_checked
from rocm_accel.cli.parser import make_parser
from rocm_accel.system.child_process import ChildFailed

_REMEDIES = {
    "torch": "install the build for your GPU, from https://pytorch.org/get-started/locally/",
    "transformers": "pip install transformers",
}
_COMPARE_WITH_STOCK = ("demo", "bench")
_NEEDS = {
    **dict.fromkeys(_COMPARE_WITH_STOCK, ("torch", "transformers")),
    **dict.fromkeys(("verify", "warmup", "tune"), ("torch",)),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        _check_needs(arguments)
        if arguments.command in _COMPARE_WITH_STOCK:
            # A bad setting shows before any long work, and a ROCM_ACCEL=1 is undone.
            with settings_checked():
                enable()
            disable()
        return importlib.import_module(f"{__package__}.{arguments.command}").run(arguments)
    except UsageError as error:
        print(f"rocm-accel: {error}", file=sys.stderr)
        return 2
    except ChildFailed as failure:
        print(
            f"rocm-accel: {arguments.command} cannot start: {failure}; try rocm-accel doctor", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as head does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _check_needs(arguments: argparse.Namespace) -> None:
    needs = _NEEDS.get(arguments.command, ())
    for package in (*needs, *["transformers"] * bool(getattr(arguments, "model", None))):
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"{arguments.command} needs {package}: {_REMEDIES[package]}")
    if "torch" in needs:
        try:
            importlib.import_module("torch")
        except Exception as error:
            raise UsageError(f"torch cannot be imported ({error}); try rocm-accel doctor") from None
