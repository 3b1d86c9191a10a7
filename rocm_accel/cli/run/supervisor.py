"""Standing between a caller and a program without being noticed: signals go in, and its end comes out."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
#: Python ignores these, and a program would inherit that.
_RESET = (signal.SIGPIPE, signal.SIGXFSZ)
#: The witness keeps its signals blocked. It reads a signal's number, and prints who sent it that signal.
_WITNESS = """
import signal, sys
for number in sys.stdin:
    received = signal.sigtimedwait([int(number)], 0.05)
    print(received and received.si_pid, flush=True)
"""


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the exit code, or minus the signal that ended the program."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        with _start_witness() as witness:
            pid = os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=_RESET)
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                # The wait has a limit, because another thread could be handed the SIGCHLD.
                received = signal.sigtimedwait(awaited, 1)
                if received and received.si_signo in _PASSED_ON and not _has_had(pid, received, witness):
                    os.kill(pid, received.si_signo)
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        while signal.sigtimedwait(awaited, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_witness() -> subprocess.Popen[bytes]:
    """Nothing tells a signal to our process group from one to us alone, except a third process in the group.

    The program must stay in that group, or it would lose the terminal and outlive a SIGKILL to the group.
    """
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _has_had(program: int, received: signal.struct_siginfo, witness: subprocess.Popen[bytes]) -> bool:
    """Whether the program got the signal too. A second Ctrl-C or SIGTERM would cut its clean-up short."""
    assert witness.stdin
    assert witness.stdout
    try:
        witness.stdin.write(b"%d\n" % received.si_signo)
    except BrokenPipeError:
        return False
    went_to_the_group = witness.stdout.readline().strip() == b"%d" % received.si_pid
    return went_to_the_group and os.getpgid(program) == os.getpgrp()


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
