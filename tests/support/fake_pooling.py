"""What makes a fake worker answer as a pooling model.

with fake_cell(workers=[pooling(RERANKER)]) as cell:
    cell.worker.script = lambda sequence: [2.0]  # The numbers before `dimensions` and the activation.
"""

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.params import VALUE_DTYPE, PoolingParams

NO_STATE = "none"

_ENCODER = {"is_encoder": True, "has_token_types": True, "max_positions": 512}
EMBEDDER = PoolingConfig(
    task="embed", architecture="BertModel", modes=("mean",), size=16, activation="normalize", **_ENCODER
)
RERANKER = PoolingConfig(
    task="classify",
    architecture="BertForSequenceClassification",
    modes=("cls",),
    has_classifier=True,
    size=1,
    labels=("LABEL_0",),
    activation="sigmoid",
    **_ENCODER,
)


def pooling(config=EMBEDDER, max_model_len=256, **fields):
    """Arguments of `worker_info`."""
    fields = {"head_kind": "pool", "head_info": config.encode(), "max_model_len": max_model_len} | fields
    if not config.is_encoder:
        return fields
    group = worker_pb2.CacheGroup(block_size_tokens=max_model_len, dtype="float32", state_kind=NO_STATE)
    return {"num_blocks": 0, "staging_blocks": 0, "cache_groups": [group]} | fields


def bag_of_tokens(sequence):
    """The default script: how many of the tokens leave each remainder. Inputs that share tokens are near."""
    return np.bincount(np.array(sequence.token_ids) % EMBEDDER.size, minlength=EMBEDDER.size)


class FakePooler:
    def __init__(self, info):
        self._config = PoolingConfig.decode(info.head_info)

    def end_row(self, sequence, script, result):
        """Add the value of the result's latest row, if it has one. Numbers that are not finite fail it."""
        config, index = self._config, len(result.epochs) - 1
        is_last = sequence.num_computed_tokens == len(sequence.token_ids)
        assert config.can_split or (is_last and sequence.row_start == 0), "an input was split"
        if not is_last:
            return
        params = PoolingParams.decode(sequence.head_params, config, len(sequence.token_ids))
        x = np.resize(np.array(script(sequence), float), config.size)[: params.dimensions or None]
        if not np.isfinite(x).all():
            result.failed_rows.add(row=index)
            return
        activations = {
            "normalize": lambda: x / (np.linalg.norm(x) or 1),
            "sigmoid": lambda: (1 + np.tanh(x / 2)) / 2,
            "softmax": lambda: np.exp(x - np.logaddexp.reduce(x)),
            "tanh": lambda: np.tanh(x),
            "identity": lambda: x,
        }
        value = activations[config.activation if params.use_activation else "identity"]()
        result.values[index] = value.astype(VALUE_DTYPE).tobytes()
