"""The cell's counters, which outlive any one worker."""

from dataclasses import dataclass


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
