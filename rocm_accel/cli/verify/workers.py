"""Sharing the rows of ``verify`` among child processes, since compiling kernels takes most of its time."""

from __future__ import annotations

import os
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby, zip_longest

import torch
from tqdm import tqdm

from rocm_accel.cli.verify import checks
from rocm_accel.cli.verify.checks import Outcome, Row
from rocm_accel.measuring import session
from rocm_accel.system.child_process import START_SECONDS, Child, ChildFailed

#: A back end whose first rows all fail is broken as a whole, and each failure costs a restart.
_MOST_FAILURES = 5
GIVEN_UP = Outcome("skipped", f"barred untried, since its first {_MOST_FAILURES} rows failed")
#: Few rows need more GPU memory than this. One that finds none left runs again, alone.
_BYTES_EACH = 8 * 2**30
_MOST_WORKERS = 16
_KILLED = f"the process ended ({signal.strsignal(signal.SIGKILL)}"


def how_many_fit() -> int:
    """This runs in a child. On a CPU, one process already uses every core."""
    memory = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0
    return max(min(memory // _BYTES_EACH, len(os.sched_getaffinity(0)), _MOST_WORKERS), 1)


class Workers:
    def __init__(
        self, rows: Sequence[Row], outcomes: dict[Row, Outcome], seconds: float, cancelled: threading.Event
    ) -> None:
        """The workers fill in ``outcomes``, which stays valid if they are cancelled."""
        self._rows, self._outcomes, self._seconds, self._cancelled = rows, outcomes, seconds, cancelled
        self._by_backend: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in rows:
            self._by_backend[row.op, row.backend].append(row)
        self._progress = tqdm(total=len(rows), leave=False, disable=None)
        self._lock = threading.Lock()

    def run(self, count: int) -> None:
        """Runs one library at a time, in new processes, so that none is blamed for another's damage."""
        with self._progress:
            for backend in dict.fromkeys(row.backend for row in self._rows):
                self._progress.set_description(backend)
                by_op = [rows for (_, name), rows in self._by_backend.items() if name == backend]
                if count > 1:
                    self._work_together(by_op, count)
                self._work(iter([[row for row in chain(*by_op) if row not in self._outcomes]]), is_alone=True)

    def _work_together(self, by_op: list[list[Row]], count: int) -> None:
        # Both sizes of a case share their kernels. The ops take turns, so that a slow one does not come last.
        cases = [[list(rows) for _, rows in groupby(its, lambda row: (row.case, row.dtype))] for its in by_op]
        batches = iter(list(filter(None, chain(*zip_longest(*cases)))))
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda _: self._work(batches, is_alone=False), range(count)))

    def _work(self, batches: Iterator[list[Row]], is_alone: bool) -> None:
        with Child(cancelled=self._cancelled) as child:
            for row in chain.from_iterable(batches):
                try:
                    outcome = self._outcome(child, row)
                except ChildFailed:
                    if is_alone:
                        raise
                    return
                # The others may have taken the memory. The system kills a process when the CPU's runs out.
                is_crowded_out = outcome.status == "skipped" or str(outcome.detail).startswith(_KILLED)
                if is_alone or not is_crowded_out:
                    with self._lock:
                        self._outcomes[row] = outcome
                        self._progress.update()
                elif row.size == "small" and outcome == checks.NO_MEMORY:
                    # The memory is short even for this row, so there is no room for so many workers.
                    return

    def _outcome(self, child: Child, row: Row) -> Outcome:
        first = list(map(self._outcomes.get, self._by_backend[row.op, row.backend][:_MOST_FAILURES]))
        if all(outcome and outcome.status == "failed" for outcome in first):
            return GIVEN_UP
        if all(outcome == checks.NO_MEMORY for outcome in first):
            return checks.NO_MEMORY
        # Starting, and importing torch, is not the row's time.
        child.call(START_SECONDS, session.machine)
        return checks.run_in(child, row, self._seconds)
