"""Sets up a process's log: one line for each record, tagged by role, on standard error."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Any

# `tercet serve` gives each child a name such as decode-2.
NAME_VARIABLE = "TERCET_LOG_NAME"

_OWN_PACKAGES = ("cli", "common", "drafter", "kernels", "platform", "runtime", "scheduler", "worker")
# These complain that Triton is missing, which the install leaves out on purpose.
_TRITON_LOGGERS = (
    "torch._library.triton",
    "torch.utils.flop_counter",
    "vllm.model_executor.layers.fused_moe.config",
    "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe",
    "vllm.model_executor.layers.fused_moe.oracle.mxfp4",
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def one_line(text: str) -> str:
    """Escapes whatever would start a line or drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """Returns what was logged as `extra={"fields": ...}`."""
    return getattr(record, "fields", {})


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # A library's own handler may have left its rendering there.
        return super().format(record)

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        fields = (f"{key}={json.dumps(value)}" for key, value in _fields(record).items())
        record.message = level + one_line(" ".join([record.message.strip(), *fields]))
        return super().formatMessage(record)

    def formatException(self, ei: Any) -> str:
        """Indents the traceback, so that no text in an exception can pass for a log record."""
        return "\n".join(f"  {one_line(line)}" for line in super().formatException(ei).split("\n"))


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "severity": record.levelname,
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage().strip(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def use_json_format(command: str) -> None:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonFormatter(os.environ.get(NAME_VARIABLE) or command))


def configure(command: str, *, is_server: bool) -> None:
    name = one_line(os.environ.get(NAME_VARIABLE) or command)
    prefix = f"%(asctime)s {name.replace('%', '%%')}[%(process)d]" if is_server else f"tercet {command}:"
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter(f"{prefix} %(message)s", "%Y-%m-%d %H:%M:%S"))
    # Some libraries lower their own loggers' levels, so the root's level alone would let them through.
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("tercet"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in _OWN_PACKAGES:
        logging.getLogger(f"tercet_{package}").setLevel(logging.INFO)
    for library in _TRITON_LOGGERS:
        logging.getLogger(library).addFilter(lambda record: "triton" not in record.getMessage().lower())
    os.environ.setdefault("VLLM_CONFIGURE_LOGGING", "0")  # Its records then come to our handler.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
