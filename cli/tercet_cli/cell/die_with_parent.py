"""Has the kernel kill a child when its parent ends. As a script, it takes PARENT_PID and a command to run."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
# Looked up before any fork, after which the dynamic loader's lock may never be released.
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(parent: int) -> None:
    """The kernel sends the signal, so it also ends a child that is stopped or deep in an import."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
