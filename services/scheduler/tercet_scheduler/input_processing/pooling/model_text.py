"""Chooses the prompt and the format of a request's texts, from the checkpoint's files and its options."""

from collections.abc import Sequence
from typing import Any

from tercet.v1 import inference_pb2 as pb
from tercet_common.pooling.config import PoolingConfig
from tercet_scheduler.errors import bad_field, quoted
from tercet_scheduler.input_processing.chat_rendering import read_variables, render_chat
from tercet_scheduler.input_processing.media.blocks import has_media
from tercet_scheduler.input_processing.pooling.formats import Format, PlainFormat, TemplateFormat
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.text.pooling_tokenizer import Frame, PoolingTokenizer

# The prompts that sentence-transformers' `encode_query` and `encode_document` look for, in order.
_PROMPT_NAMES = {"": (), "query": ("query",), "document": ("document", "passage", "corpus")}
# Those of a checkpoint's keywords that are sentence-transformers' own, or about lengths.
_NOT_FOR_TEMPLATES = ("restore_suffix", "truncation", "max_length", "padding")
_VARIABLES = "options.chat_template_kwargs_json"


class ModelText:
    """Safe to use from several threads."""

    def __init__(self, text: TextConfig, config: PoolingConfig) -> None:
        self.tokenizer = PoolingTokenizer(text.tokenizer, lowers_case=config.text.lowers_case)
        self._text, self._config, self._inputs = text, config, config.text
        # What is around every text. If a template writes the special tokens, that is not known.
        self.frame = Frame() if self._uses_template(1) else self.tokenizer.text_frame

    def format(
        self, options: pb.PoolingOptions, num_texts: int, *, task: str = "", add_special_tokens: bool = True
    ) -> Format:
        """`task` is "query" or "document" where the two are embedded apart. Options then prompt the query."""
        prompt = self._prompt(pb.PoolingOptions() if task == "document" else options, _PROMPT_NAMES[task])
        if self._uses_template(num_texts):
            return TemplateFormat(self.tokenizer, num_texts, prompt, self._template_keywords(options, task))
        if options.chat_template_kwargs_json:
            raise bad_field(_VARIABLES, "cannot be used, since this model's texts go through no template")
        frame = self.tokenizer.pair_frame if num_texts == 2 else self.frame
        frame = frame if add_special_tokens else Frame()
        return PlainFormat(self.tokenizer, frame, prompt, pools_prompt=self._inputs.pools_prompt)

    def render_chat(self, field: str, given: pb.Chat) -> str:
        if any(
            any(map(has_media, each.parts)) or any(map(has_media, each.blocks)) for each in given.messages
        ):
            raise bad_field(field, "has an image or embeddings, but a pooling model takes only text")
        chat = pb.Chat(add_generation_prompt=False)
        chat.MergeFrom(given)
        return render_chat(field, chat, self._text.template, self._text.chat_format)[0]

    def _uses_template(self, num_texts: int) -> bool:
        if self._inputs.chat_template_kwargs is not None:
            return True
        # A model that scores by the logits of "yes" and "no" has to be asked a question.
        is_asked = bool(self._config.score_token_ids and self._text.template)
        return num_texts == 2 and (self._text.has_template_flag or is_asked)

    def _prompt(self, options: pb.PoolingOptions, preferred: Sequence[str]) -> str:
        prompts = self._inputs.prompts
        if options.HasField("instruction"):
            if options.HasField("prompt_name"):
                raise bad_field("options.instruction", "and prompt_name cannot both be set")
            return options.instruction
        if not options.HasField("prompt_name"):
            names = (*preferred, self._inputs.default_prompt_name or "")
            return next((prompts[name] for name in names if name in prompts), "")
        if options.prompt_name not in prompts:
            known = f"this model's are {', '.join(prompts)}" if prompts else "this model has no named prompts"
            raise bad_field("options.prompt_name", f"is {quoted(options.prompt_name)}, but {known}")
        return prompts[options.prompt_name]

    def _template_keywords(self, options: pb.PoolingOptions, task: str) -> dict[str, Any]:
        declared = self._inputs.chat_template_kwargs or {}
        keywords = {name: value for name, value in declared.items() if name not in _NOT_FOR_TEMPLATES}
        if task:
            keywords.setdefault("task", task)
        if options.instruction:  # vLLM's templates read this, and sentence-transformers' the system message.
            keywords["instruction"] = options.instruction
        if template := self._text.template:
            keywords |= read_variables(_VARIABLES, options.chat_template_kwargs_json, template)
            has_names = isinstance(self.tokenizer.pretrained.chat_template, dict)
            if self._text.has_template_flag or not has_names:
                keywords["chat_template"] = template.tools_source  # There is only this one.
        return keywords
