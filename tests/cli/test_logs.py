"""Text that reaches the log stays text."""

import subprocess
import sys

FAILING = """
import logging, sys
from tercet_cli import logs

logs.configure("worker", is_role=True)
logging.getLogger("tercet_worker").addHandler(logging.StreamHandler(sys.stdout))  # As some libraries do.
try:
    raise ValueError(sys.argv[1])
except ValueError:
    logging.getLogger("tercet_worker").exception(sys.argv[1])
"""


def test_an_exception_can_neither_pose_as_a_record_nor_drive_the_terminal():
    text = "bad\n2026-01-01 00:00:00 worker[1] Ready\r\x1b[2J\u2028"
    log = subprocess.run([sys.executable, "-c", FAILING, text], capture_output=True, check=True).stderr
    record, *traceback = log.decode().splitlines()
    assert record.endswith(r"error: bad\n2026-01-01 00:00:00 worker[1] Ready\r\x1b[2J")
    assert traceback[-2:] == ["  ValueError: bad", r"  2026-01-01 00:00:00 worker[1] Ready\r\x1b[2J\u2028"]
    assert all(line.startswith("  ") for line in traceback)
