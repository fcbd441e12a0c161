"""Loads all that the scheduler reads from a checkpoint: tokenizer, template, image processor and defaults."""

from pathlib import Path

from tercet_common.settings import FrontendSettings
from tercet_scheduler.chat_formats.detection import detect_chat_format
from tercet_scheduler.input_processing.generation_config import load_defaults, load_eos_token_ids
from tercet_scheduler.input_processing.media.config import MediaConfig
from tercet_scheduler.text.chat_template import load_chat_template, set_default_variables
from tercet_scheduler.text.tokenizer import Tokenizer


class TextConfig:
    def __init__(self, folder: Path, settings: FrontendSettings) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.media = MediaConfig(folder, tokenizer, settings)
        self.template = load_chat_template(
            tokenizer, settings.chat_template, settings.chat_template_content_format
        )
        if self.template:
            set_default_variables(self.template, settings.default_chat_template_kwargs)
        self.has_template_flag = settings.chat_template is not None
        self.chat_format = detect_chat_format(
            settings.tool_call_parser, self.template, tokenizer, settings.reasoning_parser
        )
        self.defaults = load_defaults(
            folder, settings.generation_config, settings.override_generation_config, settings.seed
        )
        self.eos_token_ids = load_eos_token_ids(folder, tokenizer, self.chat_format)
