"""The kinds of input and head that the worker has, by the names that a model declares.

A model's layers carry their kinds of state themselves: see `tercet_runtime.state`.
"""

from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS
from tercet_worker.heads import Head
from tercet_worker.heads.pool.head import PoolHead
from tercet_worker.heads.sample.head import SampleHead
from tercet_worker.inputs import InputKind
from tercet_worker.inputs.images import Images

INPUTS: dict[str, type[InputKind]] = {"token_ids": InputKind, IMAGE: Images, PROMPT_EMBEDS: InputKind}
HEADS: dict[str, type[Head]] = {"sample": SampleHead, "pool": PoolHead}
