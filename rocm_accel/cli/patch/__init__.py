"""``rocm-accel patch``. It imports neither torch nor a host, and runs no other program."""

from __future__ import annotations

import argparse
import contextlib
import sys

from rocm_accel.cli.errors import UsageError
from rocm_accel.cli.patch import series_files, transaction, trees
from rocm_accel.cli.patch.tree_state import FileState, read_state
from rocm_accel.cli.patch.trees import PATCHABLE, Refusal
from rocm_accel.reporting.text_table import format_table

#: Each action ends with its first line if there was nothing to change, and otherwise with its second.
_OUTCOMES = {
    "check": ("The series is already applied.", "The series can be applied. Nothing was changed."),
    "apply": ("The series is already applied.", "Applied."),
    "revert": ("The series is not applied.", "Reverted."),
}


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "list":
        rows = []
        for name, host in PATCHABLE.items():
            subjects = "\n".join(f"{patch.number} {patch.subject}" for patch in series_files.load(name))
            rows.append((name, host.versions or "any with fused RoPE", subjects))
        print(format_table(("host", "versions", "patches"), rows))
        return 0
    if arguments.action == "show":
        if arguments.host not in PATCHABLE:
            raise UsageError(f"unknown host {arguments.host!r}; the choices are {', '.join(PATCHABLE)}")
        # A pager or ``head`` may stop reading.
        with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            stream.writelines(patch.text.encode() for patch in series_files.load(arguments.host))
        return 0
    try:
        tree = trees.find(arguments.target)
        with transaction.locked(tree.root):
            _change(arguments.action, tree)
    except (Refusal, OSError) as error:
        outcome = ". Nothing was changed" if isinstance(error, Refusal) else ""
        print(f"rocm-accel: {error}{outcome}", file=sys.stderr)
        return 1
    return 0


def _change(action: str, tree: trees.Tree) -> None:
    print(tree)
    files, left_out = read_state(tree)
    if any(file.is_outdated for file in files):
        print("It has the series of an earlier rocm-accel, which apply replaces and revert removes.")
    if action == "revert":
        # The blocks go first, so that the host imports at every moment.
        blocks_first = sorted(files, key=lambda file: not file.is_appended_to)
        changes = [(file, file.reverted) for file in blocks_first if file.reverted != file.current]
    else:
        for note in left_out:
            print(note)
        changes = [(file, file.applied) for file in files if file.applied != file.current]
        if changes:
            patched = [file for file in files if file.is_appended_to and file.applied != file.reverted]
            tree.require_supported({file.path: file.reverted for file in patched})
    for file, content in changes:
        print(f"  {_verb(file, content):9} {file.path.relative_to(tree.root)}")
    if action == "check":
        transaction.require_writable([file.path for file, _ in changes])
    else:
        transaction.commit([(file.path, file.current, content) for file, content in changes])
        transaction.clear_leftovers([file.path for file in files])
    print(_OUTCOMES[action][bool(changes)])


def _verb(file: FileState, content: bytes | None) -> str:
    if content is None or file.current is None:
        return "remove" if content is None else "create"
    if content.startswith(file.current):
        return "append to"
    return "cut from" if content == file.reverted else "update"
