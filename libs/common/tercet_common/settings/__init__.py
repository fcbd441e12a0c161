"""The settings of the three roles. Each field is a flag and a TERCET_ variable of the same name.

A new field reaches its role's command and `tercet serve` with no other edit. None lets the role choose.
"""

from tercet_common.settings.drafter import DrafterSettings
from tercet_common.settings.front import FrontSettings
from tercet_common.settings.frontend import FrontendSettings
from tercet_common.settings.role import ModelSource, RoleSettings
from tercet_common.settings.scheduler import LoraModule, SchedulerSettings
from tercet_common.settings.worker import (
    LoraSettings,
    ParallelSettings,
    PoolingSettings,
    TierSettings,
    WorkerSettings,
)

__all__ = [
    "DrafterSettings",
    "FrontSettings",
    "FrontendSettings",
    "LoraModule",
    "LoraSettings",
    "ModelSource",
    "ParallelSettings",
    "PoolingSettings",
    "RoleSettings",
    "SchedulerSettings",
    "TierSettings",
    "WorkerSettings",
]
