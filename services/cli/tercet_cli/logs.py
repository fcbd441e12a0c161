"""Sets up a process's log: one line for each record, tagged by role, on standard error."""

import logging
import os
import re

# `tercet serve` gives each child a name such as decode-2.
NAME_VARIABLE = "TERCET_LOG_NAME"

_OWN_PACKAGES = ("cli", "drafter", "kernels", "runtime", "scheduler", "serving", "training", "worker")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def one_line(text: str) -> str:
    """Escapes whatever would start a line or drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        record.message = level + one_line(record.message.strip())
        return super().formatMessage(record)


def configure(command: str, *, is_role: bool) -> None:
    name = one_line(os.environ.get(NAME_VARIABLE) or command).replace("%", "%%")
    prefix = f"%(asctime)s {name}[%(process)d]" if is_role else f"tercet {command}:"
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(f"{prefix} %(message)s", "%Y-%m-%d %H:%M:%S"))
    # Some libraries lower their own loggers' levels, so the root's level alone would let them through.
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("tercet"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in _OWN_PACKAGES:
        logging.getLogger(f"tercet_{package}").setLevel(logging.INFO)
    os.environ.setdefault("VLLM_CONFIGURE_LOGGING", "0")  # Its records then come to our handler.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
