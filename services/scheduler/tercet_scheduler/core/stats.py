"""The cell's counters, which outlive any one worker."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(slots=True)
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_views: int = 0
    encoder_cache_hits: int = 0
    preemptions: int = 0
    migrations: int = 0
    handovers: int = 0
    failed_transfers: int = 0
    transferred_bytes: int = 0
    transfer_seconds: float = 0


@dataclass(slots=True)
class TierTotals:
    """The counters are by where blocks were restored from: "host", "disk", or "p2p" for another worker."""

    restores: Counter[str] = field(default_factory=Counter)  # One from two places counts for both.
    failed_restores: Counter[str] = field(default_factory=Counter)
    restored_tokens: Counter[str] = field(default_factory=Counter)  # A part of `cached_tokens`.
    restored_bytes: Counter[str] = field(default_factory=Counter)
    restore_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    declined_restores: int = 0
    saved_bytes: int = 0
    failed_saves: int = 0
    unsaved_blocks: int = 0  # Left the device before they could be saved.
