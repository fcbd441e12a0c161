"""The workloads of natural text, on which speculation is measured."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TextWorkload:
    name: str
    streams: int
    prompts: tuple[str, ...]  # Each is a user's message.
    max_tokens: int


def _read_workloads() -> list[TextWorkload]:
    texts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    edit, quote = texts["edit_instruction"].format, texts["quote_instruction"].format
    # Asked in these ways, SmolLM2-135M-Instruct does copy these two. Some others it shortens or rewords.
    passages = (edit("\n\n".join(texts["passages"][1])), quote("\n\n".join(texts["passages"][3])))
    paragraphs = tuple(edit(paragraph) for passage in texts["passages"] for paragraph in passage)
    questions = tuple(texts["questions"])
    return [
        TextWorkload("copy", streams=1, prompts=passages, max_tokens=200),
        TextWorkload("answer", streams=1, prompts=questions[:8], max_tokens=96),
        TextWorkload("copy-16", streams=16, prompts=paragraphs, max_tokens=56),
        TextWorkload("answer-16", streams=16, prompts=questions, max_tokens=96),
    ]


TEXT_WORKLOADS = {workload.name: workload for workload in _read_workloads()}
