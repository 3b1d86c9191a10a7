"""The child's side of a trial. It leaves an empty answer if the back end is safe to load, or why not."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from ..backends import _table
from ..backends._base import Unusable
from . import _trials
from ._child_trial import GRACE_SECONDS, OUT_OF_MEMORY
from ._tolerance import WrongResult


def main(scratch: Path) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # An exit unwinds a build, which then removes its own lock.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    op, name, kind, hazard, may_build = pickle.loads((scratch / "request").read_bytes())
    if getattr(kind, "determinism", "off") != "off":
        torch.use_deterministic_algorithms(True, warn_only=True)
    answer = ""
    try:
        if hazard.guard is not None:
            hazard.guard(may_build)
        if hazard.runs_kernels:
            # The parent judges the numbers, for each kind of call. Here they only have to arrive.
            with contextlib.suppress(WrongResult):
                _trials.run(op, _table.load(op, name), kind)
        else:
            importlib.import_module(hazard.package)
    except Unusable as error:
        answer = str(error)
    except Exception as error:
        if _trials.is_out_of_memory(error):
            return OUT_OF_MEMORY
        answer = f"it raised {_trials.summary(error)} in a trial's child process: check its installation"
    (scratch / "answer").write_text(answer, encoding="utf-8")
    return 0


def _end_with_parent(parent: int) -> None:
    """The parent keeps the time limit. Without it, a hung child would hold the GPU for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        os.killpg(os.getpid(), signal_number)
        time.sleep(GRACE_SECONDS)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
