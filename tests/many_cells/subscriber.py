"""Rebuilds a cache's contents from KV events, as a router does, and reads the scheduler's own to compare.

Both give sets of (medium, group, prefix). A prefix is a digest of the adapter's name, the client's salt and
all tokens up to the end of a block. Neither side uses the other's hashes.
"""

import hashlib

import msgspec
import zmq

from tercet_scheduler.core.tiers import Tier

MEDIUMS = {Tier.DEVICE: "GPU", Tier.HOST: "CPU", Tier.DISK: "STORAGE"}
KEEP_ALL_TOKENS = ("full_attention", "mla_attention")


def prefix_after(parent, token_ids, extra_keys=None):
    content = (
        parent,
        list(token_ids),
        [each if isinstance(each, str) else each[0] for each in extra_keys or ()],
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def prefixes(token_ids, block_size, lora_name=None, salt=""):
    """What a router looks up for a request."""
    prefix, found = lora_name, []
    for start in range(0, len(token_ids) - block_size + 1, block_size):
        keys = [salt] if salt and not start else None
        found.append(prefix := prefix_after(prefix, token_ids[start : start + block_size], keys))
    return found


class Index:
    """It fails on an event that a router would have to drop, or would count twice."""

    def __init__(self):
        self._prefixes = {}  # By medium, group and hash.
        self.kinds = {}

    @property
    def contents(self):
        return {(medium, group, prefix) for (medium, group, _), prefix in self._prefixes.items()}

    def apply(self, event):
        match event["type"]:
            case "AllBlocksCleared":
                self._prefixes.clear()
            case "BlockRemoved":
                for block_hash in event["block_hashes"]:
                    del self._prefixes[event["medium"], event["group_idx"], block_hash]
            case "BlockStored":
                self._store(event)

    def _store(self, event):
        group, size = event["group_idx"], event["block_size"]
        self.kinds[group] = event["kv_cache_spec_kind"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        prefix = event["lora_name"]
        if (parent := event["parent_block_hash"]) is not None:
            groups = [each for each, kind in self.kinds.items() if each == group or kind in KEEP_ALL_TOKENS]
            keys = [(medium, each, parent) for medium in MEDIUMS.values() for each in groups]
            (prefix,) = {self._prefixes[key] for key in keys if key in self._prefixes}
        for index, (block_hash, keys) in enumerate(
            zip(event["block_hashes"], event["extra_keys"], strict=True)
        ):
            key = event["medium"], group, block_hash
            assert key not in self._prefixes
            prefix = prefix_after(prefix, event["token_ids"][index * size : (index + 1) * size], keys)
            self._prefixes[key] = prefix


def held_copies(cell):
    """The core's own record, by (medium, group, the scheduler's hash)."""
    return {
        (MEDIUMS[place.tier], group, block_hash)
        for worker in cell.workers.values()
        for place, group, block_hash in worker.cached_blocks()
    }


def held_contents(cell, sequences, block_size):
    """The core's copies of the blocks of these sequences."""
    prefix_of = {}
    for each in sequences:
        own = prefixes(each.token_ids, block_size, each.adapter and each.adapter.name, each.client_salt)
        prefix_of |= {each.block_hash(index, block_size): prefix for index, prefix in enumerate(own)}
    return {(medium, group, prefix_of[key]) for medium, group, key in held_copies(cell) if key in prefix_of}


class Subscriber:
    """Follows a real socket. `decode` turns a payload into events as dictionaries."""

    def __init__(self, endpoint, topic="", *, binds=False, decode=None, **options):
        self.index, self.events, self.frames = Index(), [], []
        self._decode = decode or (lambda payload: msgspec.msgpack.decode(payload)[1])
        self._is_in_step = False
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        for name, value in {"linger": 0, "subscribe": topic.encode(), **options}.items():
            setattr(self.socket, name, value)
        (self.socket.bind if binds else self.socket.connect)(endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def read(self):
        """Applies what has arrived, from the first AllBlocksCleared on. Returns the contents."""
        while self.socket.poll(0):
            self.frames.append(frames := self.socket.recv_multipart())
            for event in self._decode(frames[2]):
                self._is_in_step |= event["type"] == "AllBlocksCleared"
                if self._is_in_step:
                    self.events.append(event)
                    self.index.apply(event)
        return self.index.contents
