"""A worker's handshake names its kinds of input, state and head, and the scheduler must know each."""

import pytest

from tercet_scheduler.core.heads.sample import SampleHead
from tercet_scheduler.core.state.full_attention import FullAttentionManager
from tercet_scheduler.core.state.sliding_window import SlidingWindowManager
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.step_messages import decode_capacity
from tests.support.fake_worker import worker_info


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_kinds": ["token_ids", "smell"]}, "input 'smell', and this scheduler knows only token_ids"),
        ({"cache_groups": [{"block_size_tokens": 4, "state_kind": "tape"}]}, "state 'tape'"),
        ({"head_kind": "vote"}, "head 'vote'"),
    ],
)
def test_an_unknown_kind_is_refused_by_name(fields, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode_capacity(worker_info(**fields))


def test_a_worker_that_names_no_kinds_samples_from_attention():
    capacity = decode_capacity(worker_info(groups={None: 64, 8: 64}))
    assert [group.manager for group in capacity.groups] == [FullAttentionManager, SlidingWindowManager]
    assert isinstance(capacity.head, SampleHead)


def test_a_window_must_have_a_size():
    with pytest.raises(ProtocolError, match="window_tokens"):
        decode_capacity(worker_info(cache_groups=[{"block_size_tokens": 4, "state_kind": "sliding_window"}]))
