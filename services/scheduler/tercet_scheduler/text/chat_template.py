"""Chooses the chat template: the one that --chat-template gives, or else the checkpoint's."""

import json
import os
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.text.chat_template import ChatTemplate, checkpoint_template
from tercet_common.text.loading import read_template
from tercet_scheduler.text.tokenizer import Tokenizer


def load_chat_template(
    tokenizer: Tokenizer, override: str | None, content_format: str = "auto"
) -> ChatTemplate | None:
    """Load the template, given the values of --chat-template and --chat-template-content-format."""
    if override is None:
        origin = "the model's chat template (--chat-template replaces it)"
        return checkpoint_template(tokenizer.pretrained, origin, content_format, tokenizer.folder)
    source = _override_source(override)
    return ChatTemplate(tokenizer.pretrained, source, source, "--chat-template", content_format)


def set_default_variables(template: ChatTemplate, given: str | None) -> None:
    """Apply the value of --default-chat-template-kwargs."""
    template.default_variables = json.loads(given or "{}")
    if reserved := sorted(template.default_variables.keys() & template.reserved_variables):
        raise StartupError(f"--default-chat-template-kwargs sets {reserved[0]!r}, which is not a variable")


def _override_source(override: str) -> str:
    if os.path.isfile(override):  # noqa: PTH113 (Path raises on a template that is too long for a name.)
        return read_template(Path(override))
    if "{{" not in override and "{%" not in override:
        raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    return override
