"""The scheduler counts every family's images in a process where torch cannot be imported."""

import json
import subprocess
import sys

import pytest

from tercet_common.inputs.image_processor import ImageProcessor
from tests.support.tiny_processors import FILES, write_processor

_SCRIPT = """
import json, pathlib, sys
from tercet_scheduler.text.without_torch import hide_model_libraries
hide_model_libraries()
from tercet_common.inputs.image_processor import ImageProcessor
print(json.dumps([ImageProcessor(pathlib.Path(each)).layout(70, 30) for each in sys.argv[1:]]))
"""


@pytest.mark.slow
def test_layouts_need_no_torch(tmp_path):
    folders = [tmp_path / model_type for model_type in FILES]
    for folder in folders:
        folder.mkdir()
        write_processor(folder, folder.name)
    run = subprocess.run([sys.executable, "-c", _SCRIPT, *folders], capture_output=True, text=True)
    assert run.stderr == ""
    assert json.loads(run.stdout) == [list(ImageProcessor(folder).layout(70, 30)) for folder in folders]
