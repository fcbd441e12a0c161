"""Converts the protos of images and prompt embeddings to content blocks, and finds them in a request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tercet.v1 import inference_pb2 as pb
from tercet_common.inputs.span_data import EMBEDS_DTYPES, EmbedsData
from tercet_scheduler.content import Embeds, Image, Media
from tercet_scheduler.errors import bad_field, invalid
from tercet_scheduler.input_processing.media.data_urls import decode_data_url, is_data_url

DTYPE_NAMES = {
    pb.EMBEDS_DTYPE_FLOAT32: "float32",
    pb.EMBEDS_DTYPE_FLOAT16: "float16",
    pb.EMBEDS_DTYPE_BFLOAT16: "bfloat16",
}
_ROLES_WITH_IMAGES = ("user", "tool")

type Part = pb.ContentPart | pb.ContentBlock


def has_media(part: Part) -> bool:
    return part.HasField("image") or part.HasField("prompt_embeds")


def read_media(path: str, part: Part, role: str) -> Media:
    """Read a part for which `has_media` is true."""
    if part.text or (part.HasField("image") and part.HasField("prompt_embeds")):
        raise bad_field(path, "may have only one of text, image and prompt_embeds")
    if part.HasField("prompt_embeds"):
        return read_embeds(path, part.prompt_embeds)
    if role not in _ROLES_WITH_IMAGES:
        raise bad_field(path, "has an image, which only a user's message or a tool's result may hold")
    if not is_data_url(url := part.image.url):
        return Image(path, None if url else part.image.data)
    try:
        return Image(path, decode_data_url(url))
    except ValueError as error:
        raise invalid(path, f"{path}: {error}") from None


def read_embeds(path: str, embeds: pb.PromptEmbeds) -> Embeds:
    if not (dtype := DTYPE_NAMES.get(embeds.dtype)):
        raise bad_field(path, "has embeddings with no dtype")
    values = embeds.data
    if not values:
        raise bad_field(path, "has embeddings with no rows")
    if not embeds.width or len(values) % (embeds.width * EMBEDS_DTYPES[dtype].itemsize):
        raise bad_field(path, f"has {len(values)} bytes, which are not whole rows of {embeds.width} {dtype}")
    return Embeds(path, EmbedsData(dtype, embeds.width, values))


@dataclass
class MediaInventory:
    """What must be known of a request's media before its prompts are read."""

    num_bytes: int = 0
    longest_text_bytes: int = 0  # Of any one prompt, without its media.
    remote_images: list[tuple[str, pb.Image]] = field(default_factory=list)  # Each with its part's path.


def take_inventory(prompts: Mapping[str, pb.Prompt]) -> MediaInventory:
    """`prompts` are keyed by their paths."""
    inventory = MediaInventory()
    for prompt_path, prompt in prompts.items():
        num_bytes = prompt.prompt_embeds.ByteSize()
        for path, part in _media_parts(f"{prompt_path}.chat", prompt.chat):
            num_bytes += part.image.ByteSize() + part.prompt_embeds.ByteSize()
            if (url := part.image.url) and not is_data_url(url):
                inventory.remote_images.append((path, part.image))
        inventory.num_bytes += num_bytes
        if not prompt.HasField("token_ids"):
            inventory.longest_text_bytes = max(inventory.longest_text_bytes, prompt.ByteSize() - num_bytes)
    return inventory


def _media_parts(path: str, chat: pb.Chat) -> Iterator[tuple[str, Part]]:
    for place, message in enumerate(chat.messages):
        for name in ("parts", "blocks"):
            for index, part in enumerate(getattr(message, name)):
                if has_media(part):
                    yield f"{path}.messages[{place}].{name}[{index}]", part
