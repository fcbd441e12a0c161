"""The work for one prompt of `LLM.generate`, or one conversation of `LLM.chat`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tercet._clients import Client
from tercet.inputs import content_of
from tercet.lora.request import LoRARequest
from tercet.outputs import RequestOutput
from tercet.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Generation:
    options: dict[str, Any]  # For the client.
    lora_request: LoRARequest | None
    has_text: bool

    def complete(self, prompt: Mapping[str, Any], client: Client) -> list[RequestOutput]:
        options = self.options | {key: prompt[key] for key in prompt.keys() & {"cache_salt"}}
        return self._result(client.generate([content_of(prompt)], **options), prompt.get("prompt"))

    def chat(self, messages: Sequence[Any], template: dict[str, Any], client: Client) -> list[RequestOutput]:
        """As in vLLM, the text is all that the model wrote, so a chat runs as its tokens, unparsed."""
        if any(_has_media(message) for message in messages):  # Token ids cannot stand for those.
            reply = client.chat([_with_images(each) for each in messages], **template, **self.options)
            for choice in reply.choices:
                if choice.reasoning or choice.tool_calls:
                    choice.text = self._unparsed_text(choice, client)
        else:
            adds = self.options.get("add_special_tokens")
            token_ids = client.tokenize(messages, add_special_tokens=adds, **template).token_ids
            reply = client.generate([list(token_ids)], **self.options | {"add_special_tokens": None})
        return self._result(reply, client.detokenize(reply.choices[0].prompt_token_ids).text)

    def _unparsed_text(self, choice: pb.Choice, client: Client) -> str:
        keeps_stop = self.options.get("include_stop_str_in_output")
        if stop := choice.stop_string:
            return client.detokenize(choice.token_ids).text.rpartition(stop)[0] + (stop if keeps_stop else "")
        is_whole = keeps_stop or choice.finish_reason == pb.FINISH_REASON_LENGTH
        return client.detokenize(choice.token_ids if is_whole else choice.token_ids[:-1]).text

    def _result(self, reply: pb.GenerateResponse, prompt: str | None) -> list[RequestOutput]:
        if not self.has_text:
            for choice in reply.choices:
                choice.text = ""
        return [RequestOutput.from_reply(reply, prompt, self.lora_request)]


def _parts_of(message: Any) -> list[Any]:
    """A message of the wrong shape has none here, and is the client's to refuse."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else []


def _has_media(message: Any) -> bool:
    return any(isinstance(part, Mapping) and part.get("type") != "text" for part in _parts_of(message))


def _with_images(message: Any) -> Any:
    """Spells vLLM's `image_pil` parts as the client does."""
    parts = [
        {"type": "image", "image": part["image_pil"]}
        if isinstance(part, Mapping) and "image_pil" in part
        else part
        for part in _parts_of(message)
    ]
    return {**message, "content": parts} if parts else message
