"""The argument parser of a script that takes `LLM`'s flags."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any

_FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Reads `--max_model_len` as `--max-model-len`. A script's own flag replaces one of the same name."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("conflict_handler", "resolve")
        super().__init__(*args, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        given = sys.argv[1:] if args is None else args
        return super().parse_known_args([_FLAG_NAME.sub(self._spell, each) for each in given], namespace)

    def _spell(self, name: re.Match[str]) -> str:
        return name[0] if name[0] in self._option_string_actions else name[0].replace("_", "-")
