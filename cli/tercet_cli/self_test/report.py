"""The report, in Markdown. Each line is written at once, so a run that hangs or is killed leaves its part."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tercet import TercetError
from tercet_cli.errors import CommandError


class Report:
    def __init__(self, file: TextIO) -> None:
        self.failures: list[str] = []
        self._file = file

    def heading(self, title: str) -> None:
        print(title, flush=True)
        self._write(f"## {title}\n")

    def quote(self, text: str) -> None:
        """Adds text as an indented block, in which nothing is markup."""
        self._write(textwrap.indent(text.rstrip(), "    ") + "\n")

    def say(self, text: str) -> None:
        """Adds text that the terminal shows too."""
        print(textwrap.indent(text, "  "), flush=True)
        self.quote(text)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Records a step's failure, after which the next step still runs."""
        try:
            yield
        except (CommandError, TercetError) as error:
            self.failures.append(name)
            self.say(f"FAILED  {name}: {error}")

    def _write(self, text: str) -> None:
        print(text, file=self._file, flush=True)
