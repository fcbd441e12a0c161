"""The two bounds on what clients can make a cell hold."""

from tercet_common.settings import FrontendSettings
from tercet_scheduler.memory_budget import MemoryBudget
from tercet_scheduler.sequence_quota import SequenceQuota


class ClientLimits:
    def __init__(self, settings: FrontendSettings) -> None:
        self.budget = MemoryBudget(settings.max_client_memory, settings.num_tenants)
        self.quota = SequenceQuota(settings.max_queued_sequences, settings.num_tenants)
