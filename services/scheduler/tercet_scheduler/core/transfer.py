"""What the core asks of the two ends of a KV transfer. worker.proto has their rules."""

from typing import NamedTuple


class Offer(NamedTuple):
    transfer_id: int
    sequence_id: int
    blocks: list[int]
    peer: str


class Pull(NamedTuple):
    transfer_id: int
    address: str
    blocks: list[int]


class EndTransfer(NamedTuple):
    transfer_id: int
    failed: bool


type TransferCommand = Offer | Pull | EndTransfer
