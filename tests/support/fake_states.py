"""A FakeDevice's recurrent state, which is its last cache group. A state is the digest of a context."""

RECURRENT = "recurrent"


class FakeStates:
    def __init__(self, cache, block_size):
        self._cache = cache
        self._block_size = block_size
        self._readers, self._writers = {}, {}  # The sequences that use each block in this step.

    def begin_step(self):
        self._readers, self._writers = {}, {}

    def of(self, sequence):
        if sequence.draft_state is not None:
            return sequence.draft_state
        return self._cache[self._block(sequence, sequence.num_computed_tokens)][0]

    def read(self, sequence):
        if sequence.num_computed_tokens:
            assert self.of(sequence) == sequence.digests[-1], "a row starts from the wrong state"
            if sequence.draft_state is None:
                block = self._block(sequence, sequence.num_computed_tokens)
                assert self._writers.get(block, sequence) is sequence, "a row reads what another writes"
                self._readers.setdefault(block, []).append(sequence)

    def write(self, sequence, end, num_drafts):
        """After a row that ends at `end` without its drafts. A block takes its last token's state."""
        last_ends = {self._block(sequence, each): each for each in range(end, end + num_drafts + 1)}
        kept = sequence.num_computed_tokens
        for block, own_end in last_ends.items():
            users = [*self._readers.get(block, ()), self._writers.setdefault(block, sequence)]
            assert all(user is sequence for user in users), "a row writes what another uses"
            self._cache[block] = [sequence.digests[own_end - 1] if own_end <= kept else "a rejected draft"]
        sequence.draft_state = None if kept in last_ends.values() else sequence.digests[-1]

    def _block(self, sequence, num_tokens):
        return sequence.tables[-1][(num_tokens - 1) // self._block_size]
