"""The settings of `tercet self-test`, besides those that it passes on to its cell."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import setting


@dataclass(frozen=True, kw_only=True)
class SelfTestSettings:
    report: str = setting("tercet-report.md", types.file, "where to write the report")
    step_wait: float = setting(3600, types.timeout, "for the conformance tests, a start-up or a reply")
