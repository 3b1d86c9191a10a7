"""``rocm-accel patch``. It imports neither torch nor a host, and runs no other program."""

from __future__ import annotations

import argparse
import contextlib
import sys

from rocm_accel.cli.errors import UsageError
from rocm_accel.cli.patch import series_files, transaction, trees
from rocm_accel.cli.patch.hosts import HOSTS, Refusal
from rocm_accel.cli.patch.tree_state import FileState, read_state
from rocm_accel.text_table import format_table


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "list":
        rows = [
            (
                name,
                host.describe_versions(),
                "\n".join(f"{p.number} {p.subject}" for p in series_files.load(name)),
            )
            for name, host in HOSTS.items()
        ]
        print(format_table(("host", "versions", "patches"), rows))
        return 0
    if arguments.action == "show":
        if arguments.host not in HOSTS:
            raise UsageError(f"unknown host {arguments.host!r}; the choices are {', '.join(HOSTS)}")
        _write_quietly("".join(patch.text for patch in series_files.load(arguments.host)))
        return 0
    try:
        _change(arguments.action, trees.find(arguments.target))
    except (Refusal, OSError) as error:
        print(f"rocm-accel: {error}", file=sys.stderr)
        return 1
    return 0


def _change(action: str, tree: trees.Tree) -> None:
    print(tree)
    files = read_state(tree, series_files.load(tree.host))
    if action == "revert":
        # The blocks go first and come last, so that the host imports at every moment.
        changes = [(file, file.reverted) for file in reversed(files) if file.reverted != file.current]
    else:
        changes = [(file, file.applied) for file in files if file.applied != file.current]
        if changes:
            tree.require_supported({file.path: file.reverted for file in files if file.is_appended_to})
    if not changes:
        print("The series is not applied." if action == "revert" else "The series is already applied.")
        return
    for file, content in changes:
        print(f"  {_verb(file, content):9} {file.path.relative_to(tree.root)}")
    if action == "check":
        transaction.require_writable([file.path for file, _ in changes])
        print("The series can be applied. Nothing was changed.")
        return
    transaction.commit([(file.path, file.current, content) for file, content in changes])
    print("Reverted." if action == "revert" else "Applied.")


def _verb(file: FileState, content: bytes | None) -> str:
    if content is None or file.current is None:
        return "remove" if content is None else "create"
    return "append to" if content.startswith(file.current) else "cut from"


def _write_quietly(text: str) -> None:
    """A pager or ``head`` may stop reading."""
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stream:
        stream.write(text.encode())
