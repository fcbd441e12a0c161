"""`tercet train-drafter`: generates answers with the target, trains a draft head on them, and measures it."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_drafter.training import acceptance
from tercet_drafter.training.answer_collection import collect_answers
from tercet_drafter.training.answer_requests import HELD_OUT_SHARD, PromptEncoder, plan_shards
from tercet_drafter.training.answers import Answer, load_shard
from tercet_drafter.training.batch import has_roots
from tercet_drafter.training.export import export_head
from tercet_drafter.training.initialization import initial_head
from tercet_drafter.training.output_folder import RunInputs, open_output_folder
from tercet_drafter.training.prompts import Prompts, choose_prompts
from tercet_drafter.training.settings import TrainingSettings
from tercet_drafter.training.trainer import Trainer, fit
from tercet_runtime.config_file import read_config, read_text_config
from tercet_runtime.eagle3 import hidden_layer_ids
from tercet_runtime.fingerprint import fingerprint_folder
from tercet_runtime.quantization.formats import read_format

logger = logging.getLogger(__name__)


def run(settings: TrainingSettings) -> None:
    """Starts a run or resumes it, and prints the head's acceptance. Raises StartupError if it cannot."""
    try:
        _run(settings)
    except OSError as error:
        raise StartupError(f"Cannot train into {settings.output_dir}: {error}") from error


def _run(settings: TrainingSettings) -> None:
    prompts = choose_prompts(settings.prompts_file, settings.num_prompts, settings.seed)
    target = model_files.fetch(settings.source, weights=True)
    if read_format(read_config(target), target):  # transformers reads some only with other packages.
        raise StartupError(f"{target} is quantized. Train on its 16-bit original; the head serves both.")
    layer_ids = hidden_layer_ids(target, None)
    context = _context_length(target)
    encoder = PromptEncoder(target)
    requests = plan_shards(
        prompts, encoder, context=context, max_answer_tokens=settings.max_answer_tokens, seed=settings.seed
    )
    folder = Path(settings.output_dir).expanduser()
    with open_output_folder(folder, _answer_inputs(settings, target, prompts)) as resume_folder:
        shards = {resume_folder / f"{name}.safetensors": shard for name, shard in requests.items()}
        collect_answers(target, layer_ids, encoder.eos_token_ids, shards)
        held_out = _usable_answers(path for path in shards if path.stem == HELD_OUT_SHARD)
        answers = _usable_answers(path for path in shards if path.stem != HELD_OUT_SHARD)
        logger.info(
            "Training on %d tokens of %d answers",
            sum(each.num_answer_tokens for each in answers),
            len(answers),
        )
        head = initial_head(target, answers, settings.draft_vocab_size, settings.seed)
        trainer = Trainer(head, answers, epochs=settings.epochs, seed=settings.seed)
        fit(
            trainer,
            resume_folder / "checkpoint.safetensors",
            {"--epochs": settings.epochs, "--draft-vocab-size": settings.draft_vocab_size},
        )
        export_head(head, folder, layer_ids=layer_ids, context=context)
    logger.info("Wrote the head to %s. Its resume folder can be deleted.", folder)
    print(f"Greedy decoding of {len(held_out)} held-out prompts:")
    print(acceptance.describe(acceptance.measure_acceptance(head, held_out)))


def _context_length(target: Path) -> int:
    context = read_text_config(target).get("max_position_embeddings")
    if not isinstance(context, int):
        raise StartupError(f"Training needs `max_position_embeddings` in {target / 'config.json'}.")
    return context


def _answer_inputs(settings: TrainingSettings, target: Path, prompts: Prompts) -> RunInputs:
    messages = json.dumps([prompt.messages for prompt in prompts.held_out + prompts.training])
    return {
        "MODEL (a digest of its weights)": fingerprint_folder(target),
        "MODEL (a digest of its tokenizer)": model_files.tokenizer_fingerprint(target),
        "--num-prompts": settings.num_prompts,
        "--max-answer-tokens": settings.max_answer_tokens,
        "--seed": settings.seed,
        "--prompts-file (a digest of the chosen prompts)": hashlib.sha256(messages.encode()).hexdigest()[:16],
    }


def _usable_answers(shards: Iterable[Path]) -> list[Answer]:
    answers = [answer for path in shards for answer in load_shard(path) if has_roots(answer)]
    if not answers:
        raise StartupError(
            "Every answer ended at its first token, which leaves nothing to draft. "
            "Give more prompts, or a larger --max-answer-tokens."
        )
    return answers
