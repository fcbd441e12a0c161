"""The settings of a front in a process of its own."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, setting
from tercet_common.settings.frontend import FrontendSettings


@dataclass(frozen=True, kw_only=True)
class FrontSettings(FrontendSettings):
    scheduler_address: str = setting(REQUIRED, types.address, "required; the scheduler's --front-port")
    shared_socket_fd: int | None = setting(
        None,
        types.positive,
        "for the fronts that a scheduler starts: its socket for HTTP, which they inherit",
    )
