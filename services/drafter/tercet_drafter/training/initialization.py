"""Makes an untrained draft head from the target's checkpoint and the statistics of its answers."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from tercet_drafter.training.answers import Answer
from tercet_drafter.training.draft_head import DraftHead, FrozenTensors, norm
from tercet_runtime.multimodal import auto_model_class

_ANSWERS_FOR_STATISTICS = 256
# Added to every eigenvalue, whose mean is 1, so that whitening blows up no empty direction.
_EIGENVALUE_FLOOR = 3.0


def initial_head(
    target_folder: Path, answers: Sequence[Answer], draft_vocab_size: int, seed: int
) -> DraftHead:
    transformers.logging.disable_progress_bar()
    target = auto_model_class(target_folder).from_pretrained(
        target_folder, dtype="auto", use_safetensors=True
    )
    embedding = target.get_input_embeddings().weight.detach()
    token_ids = likeliest_tokens(answers, len(embedding), draft_vocab_size)
    # Prompts are left out: a sequence's first token has channels of thousands of times the usual size.
    sample = answers[:_ANSWERS_FOR_STATISTICS]
    frozen = FrozenTensors(
        embedding=embedding,
        token_ids=token_ids,
        lm_head=target.get_output_embeddings().weight.detach()[token_ids],
        state_whitening=_whitening(
            torch.cat([each.hidden_states[-each.num_answer_tokens :] for each in sample])
        ),
        embedding_whitening=_whitening(
            norm(embedding[torch.cat([each.token_ids[-each.num_answer_tokens :] for each in sample])])
        ),
        final_whitening=_whitening(torch.cat([each.final_states for each in sample])),
    )
    return DraftHead(frozen, torch.Generator().manual_seed(seed))


def likeliest_tokens(answers: Sequence[Answer], vocab_size: int, count: int) -> torch.Tensor:
    """Returns the draft vocabulary: the `count` tokens with the most probability over all the answers."""
    mass = torch.zeros(vocab_size)
    for answer in answers:
        mass.index_add_(0, answer.top_token_ids.flatten(), answer.top_logits.softmax(-1).flatten())
    return mass.argsort(descending=True, stable=True)[:count].sort().values


def _whitening(rows: torch.Tensor) -> torch.Tensor:
    """Returns a W that makes the channels of `rows @ W.T` roughly uncorrelated and of unit size."""
    rows = rows.float()
    squares = rows.square().mean(0)
    scale = (squares + 1e-4 * squares.median()).rsqrt()
    rows = rows * scale
    values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
    gains = (values + _EIGENVALUE_FLOOR).rsqrt()
    gains /= (values * gains.square()).mean().sqrt()
    return vectors * gains @ vectors.T * scale
