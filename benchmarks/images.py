"""The time to the first token for a new picture, and for a second question about it."""

import asyncio
import base64
import io
import random
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image, ImageDraw

from benchmarks.errors import BenchmarkError
from benchmarks.interleaving import rotations
from benchmarks.metrics import no_compilations
from benchmarks.report import Report, summarize_rates
from benchmarks.server import Server, connect

# Takes a JPEG file and a question, computes one token, and gives the prompt's length.
type Ask = Callable[[bytes, str], Awaitable[int]]

TRANSFORMERS = "transformers"
_QUESTIONS = {"new picture": "What is in this picture?", "second question": "Which colours does it have?"}
_LENGTH_TOLERANCE = 0.03  # Servers' templates differ by a few tokens. One tile in 17 is more than this.
_WARM_UP_SIZE = (256, 64)  # Thin, so that it has few tiles.


def draw_picture(width: int, height: int, rng: random.Random) -> bytes:
    """Returns a JPEG file of coloured shapes."""
    picture = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(picture)
    for shape in rng.choices([draw.ellipse, draw.rectangle], k=4):
        left, top = rng.uniform(0, 0.7) * width, rng.uniform(0, 0.7) * height
        shape((left, top, left + 0.3 * width, top + 0.3 * height), fill=tuple(rng.randbytes(3)))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return file.getvalue()


async def compare_images(
    urls: Mapping[str, str],
    folder: Path,
    dtype: str,
    size: tuple[int, int],
    rounds: int,
    pause_seconds: float,
) -> Report:
    """The first server is Tercet. transformers runs in this process, in `dtype`."""
    async with AsyncExitStack() as stack:
        servers = {name: await stack.enter_async_context(connect(url)) for name, url in urls.items()}
        contenders: dict[str, Ask] = {name: partial(_ask_server, each) for name, each in servers.items()}
        contenders[TRANSFORMERS] = _load_transformers(folder, dtype)
        async with no_compilations(next(iter(urls.values()))):
            seconds, lengths = await _take_turns(contenders, size, rounds, pause_seconds)
    return _report(seconds, lengths, size, rounds)


async def _take_turns(
    contenders: Mapping[str, Ask], size: tuple[int, int], rounds: int, pause_seconds: float
) -> tuple[dict[str, dict[str, list[float]]], dict[str, int]]:
    rng = random.Random()  # Unseeded, or a second run would find its pictures cached.
    for ask in contenders.values():
        await ask(draw_picture(*_WARM_UP_SIZE, rng), _QUESTIONS["new picture"])
    seconds: dict[str, dict[str, list[float]]] = {name: {} for name in contenders}
    lengths: dict[str, int] = {}
    for number, order in rotations(list(contenders), rounds):
        picture = draw_picture(*size, rng)
        for name in order:
            await asyncio.sleep(pause_seconds)
            # transformers keeps nothing between calls, so its second question would cost as much again.
            for kind, question in list(_QUESTIONS.items())[: 1 if name == TRANSFORMERS else None]:
                started = time.perf_counter()
                length = await contenders[name](picture, question)
                seconds[name].setdefault(kind, []).append(taken := time.perf_counter() - started)
                lengths.setdefault(name, length)
                print(f"{kind} {number}/{rounds}, {name}: {taken:.2f} s", file=sys.stderr)
    return seconds, lengths


async def _ask_server(server: Server, picture: bytes, question: str) -> int:
    url = "data:image/jpeg;base64," + base64.b64encode(picture).decode()
    reply = await server.client.chat.completions.create(
        model=server.model,
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": url}},
                    {"type": "text", "text": question},
                ],
            }
        ],
        max_tokens=1,
        temperature=0,
    )
    if not reply.usage:
        raise BenchmarkError(f"{server.url} did not count the prompt's tokens")
    return reply.usage.prompt_tokens


def _load_transformers(folder: Path, dtype: str) -> Ask:
    from transformers import AutoModelForImageTextToText, AutoProcessor  # Most commands do without torch.

    processor = AutoProcessor.from_pretrained(folder)
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    async def ask(picture: bytes, question: str) -> int:
        image = Image.open(io.BytesIO(picture))
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model.generate(**inputs.to(model.dtype), do_sample=False, max_new_tokens=1)
        return len(inputs["input_ids"][0])

    return ask


def _report(
    seconds: Mapping[str, Mapping[str, list[float]]],
    lengths: Mapping[str, int],
    size: tuple[int, int],
    rounds: int,
) -> Report:
    own, *peers = seconds
    first = {name: median(each["new picture"]) for name, each in seconds.items()}
    speed_up = min(first[name] for name in peers) / first[own]
    share = median(seconds[own]["second question"]) / first[own]
    return Report(
        caption=f"Seconds to the first token for a picture of {size[0]} by {size[1]} pixels: the median of "
        f"{rounds} rounds, with the fastest and the slowest. {own} is {speed_up:.2f} times as fast as the "
        f"best of the others, and its second question costs {share:.1%} of its first.",
        header=["Server", "Prompt tokens", *(kind.capitalize() for kind in _QUESTIONS)],
        rows=[
            [name, str(lengths[name]), *(_format_seconds(each.get(kind)) for kind in _QUESTIONS)]
            for name, each in seconds.items()
        ],
        figures={
            "seconds": {
                name: {kind: summarize_rates(taken) for kind, taken in each.items()}
                for name, each in seconds.items()
            },
            "prompt_tokens": lengths,
            "to_best_peer": speed_up,
            "second_question_share": share,
        },
        failures=[
            f"{name} counted {lengths[name]} prompt tokens and {own} {lengths[own]}, so their tiles differ"
            for name in peers
            if abs(lengths[name] / lengths[own] - 1) > _LENGTH_TOLERANCE
        ],
    )


def _format_seconds(seconds: list[float] | None) -> str:
    return f"{median(seconds):.2f} ({min(seconds):.2f}–{max(seconds):.2f})" if seconds else "keeps no cache"
