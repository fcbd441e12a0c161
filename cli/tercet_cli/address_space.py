"""Explains a limit on memory, such as `ulimit -v`, that is too low for a command."""

import errno
import resource

from tercet_common.errors import StartupError

_MIB = 2**20
# With less, a native library may abort the process while it loads, which Python cannot catch.
_MIN_ADDRESS_SPACE_MIB = {"scheduler": 1536, "front": 1536, "drafter": 1024, "worker": 4096, "serve": 4096}
_MESSAGES = (
    "failed to map segment",
    "cannot map zero-fill pages",
    "cannot allocate memory",
    "can't start new thread",
    "std::bad_alloc",
)


def check_address_space(command: str) -> None:
    limit, needed = _limit_mib(resource.RLIMIT_AS), _MIN_ADDRESS_SPACE_MIB.get(command, 0)
    if limit is not None and limit < needed:
        raise StartupError(
            f"too little memory: the address space is limited to {limit} MiB, and `tercet {command}` needs "
            f"at least {needed} MiB; raise `ulimit -v`"
        )


def describe_lack_of_memory(error: BaseException) -> str | None:
    """Returns the line to print if `error`, or an error that led to it, is a failure to get memory."""
    cause: BaseException | None = error
    while cause and not _is_lack_of_memory(cause):
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__context__
    if cause is None:
        return None
    for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if (limit := _limit_mib(kind)) is not None:
            return f"too little memory: the process is limited to {limit} MiB; raise `ulimit {flag}`"
    return f"too little memory, or too many threads: {cause!r}"


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return any(message in str(error).lower() for message in _MESSAGES)


def _limit_mib(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft // _MIB
