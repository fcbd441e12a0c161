"""The first phase of training: generates the shards of answers that are not on disk yet."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from tqdm import tqdm

from tercet_drafter.training.answers import Answer, AnswerRequest, save_shard
from tercet_drafter.training.generation import AnswerGenerator
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_model

logger = logging.getLogger(__name__)


def collect_answers(
    folder: Path,
    layer_ids: tuple[int, ...],
    eos_token_ids: Set[int],
    shards: Mapping[Path, Sequence[AnswerRequest]],
) -> None:
    missing = [
        (path, index) for path, shard in shards.items() if not path.exists() for index in range(len(shard))
    ]
    if not missing:
        return
    # The context depends on every shard, so that a resumed run compiles the same program.
    context = max(len(each.token_ids) + each.max_answer_tokens for shard in shards.values() for each in shard)
    platform = select_platform()
    logger.info("Loading the target onto %s", platform.description)
    model = load_model(
        folder, platform, max_model_len=context, hidden_layer_ids=layer_ids, language_model_only=True
    )
    answers = AnswerGenerator(model, platform, eos_token_ids).answer(
        [shards[path][index] for path, index in missing]
    )

    total = sum(map(len, shards.values()))
    unsaved: dict[Path, dict[int, Answer]] = defaultdict(dict)
    bar = tqdm(
        answers, "Answering", total, initial=total - len(missing), unit="prompt", mininterval=1, smoothing=0
    )
    for number, answer in bar:
        path, index = missing[number]
        unsaved[path][index] = answer
        if len(unsaved[path]) == len(shards[path]):
            save_shard(path, [answer for _, answer in sorted(unsaved.pop(path).items())])
