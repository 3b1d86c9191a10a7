"""Standing between a caller and a program without being noticed: signals go in, and its end comes out."""

from __future__ import annotations

import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
#: Python ignores these, and a program would inherit that.
_RESET = (signal.SIGPIPE, signal.SIGXFSZ)
#: Linux's ``si_code`` for a signal from the terminal.
_FROM_THE_KERNEL = 0x80


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The exit code, or minus the signal that ended the program."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        pid = os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=_RESET)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            # With a limit, because another thread could be handed the SIGCHLD.
            received = signal.sigtimedwait(awaited, 1)
            if received and received.si_signo in _PASSED_ON and not _reached_it_too(received):
                os.kill(pid, received.si_signo)
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        while signal.sigtimedwait(awaited, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reached_it_too(received: signal.struct_siginfo) -> bool:
    """Ctrl-C goes to the whole process group, and a second one would cut the program's clean-up short."""
    return received.si_code == _FROM_THE_KERNEL and received.si_signo != signal.SIGHUP


def end_like(code: int) -> int:
    """Die of the signal that the program died of, if it did."""
    if code >= 0:
        return code
    sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
    # The first process of a container cannot be ended that way.
    return 128 - code
