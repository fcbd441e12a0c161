"""The scheduler reads every family's images, and embeddings, in a process where torch cannot be imported."""

import json
import subprocess
import sys

import pytest

from tercet.v1 import inference_pb2 as pb
from tests.support.examples import ROOT
from tests.support.image_samples import SAMPLES
from tests.support.media_front import WIDTH, media_bench
from tests.support.tiny_processors import FILES

_SCRIPT = """
import asyncio, pathlib, sys
from tercet_scheduler.text.without_torch import hide_model_libraries
hide_model_libraries()
from tercet.v1 import inference_pb2 as pb
from tests.support.media_front import media_bench
chat = pb.Chat.FromString(sys.stdin.buffer.read())
for folder in sys.argv[1:]:
    print(list(asyncio.run(media_bench(pathlib.Path(folder)).submit(chat)).prompt_token_ids))
"""


@pytest.mark.slow
async def test_prompts_need_no_torch(tmp_path):
    embeds = {"data": bytes(4 * WIDTH), "dtype": pb.EMBEDS_DTYPE_FLOAT16, "width": WIDTH}
    parts = [{"image": {"data": SAMPLES["webp turned"]}}, {"prompt_embeds": embeds}, {"text": "Hi"}]
    chat, expected = pb.Chat(messages=[{"role": "user", "parts": parts}]), []
    for model_type in FILES:
        (folder := tmp_path / model_type).mkdir()
        expected.append(list((await media_bench(folder, model_type).submit(chat)).prompt_token_ids))
    assert _prompts_without_torch(chat, [tmp_path / each for each in FILES]) == expected


def _prompts_without_torch(chat, folders):
    command = [sys.executable, "-c", _SCRIPT, *folders]
    run = subprocess.run(command, input=chat.SerializeToString(), capture_output=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr.decode()
    return list(map(json.loads, run.stdout.splitlines()))
