import json

import pytest

from tercet_cli.main import main
from tests.support.haste import one_torch_thread  # noqa: F401
from tests.support.published_configs import folder_of


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *flags):
        assert main(["plan", str(folder_of(config, tmp_path)), *flags]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in flags else output

    return run
