"""`LLM`'s keywords as one object, and as the flags of a script."""

import argparse
from types import SimpleNamespace
from typing import Any, Self

from tercet.private_cell import describe_flags

_ARGPARSE_OPTIONS: dict[str, dict[str, Any]] = {
    "ONE": {},
    "MANY": {"nargs": "+"},
    "REPEATED": {"action": "append"},
}
_WHOLE_NUMBERS = ("N", "TOKENS")  # The metavars of flags that take one.


class EngineArgs(SimpleNamespace):
    """Holds keywords for `LLM.from_engine_args`. They are checked when the cell starts."""

    @staticmethod
    def add_cli_args[P: argparse.ArgumentParser](parser: P) -> P:
        """Adds a flag for each keyword of `LLM`. One that is not given is None, which leaves it unset."""
        group = parser.add_argument_group("Tercet's cell")
        for flag in describe_flags():
            if flag["arity"] == "SWITCH":
                options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            else:
                kind = _int_if_digits if flag["metavar"] in _WHOLE_NUMBERS else str
                options = {"type": kind, "metavar": flag["metavar"] or None} | _ARGPARSE_OPTIONS[
                    flag["arity"]
                ]
            help_text = flag["help"].replace("%", "%%") if flag["help"] else argparse.SUPPRESS
            group.add_argument(*flag["names"], dest=flag["key"], help=help_text, **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the values of those flags, and leaves the script's own."""
        return cls(**{flag["key"]: getattr(args, flag["key"], None) for flag in describe_flags()})


def _int_if_digits(text: str) -> int | str:
    """Leaves any other form, such as 8K, for the cell to read."""
    return int(text) if text.isdecimal() else text
