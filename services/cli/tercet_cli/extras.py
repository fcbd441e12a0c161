"""Tells the user which extra of the distribution a role is missing."""

import re
from importlib import metadata

from tercet_serving.errors import StartupError


def require_extra(extra: str) -> None:
    pattern = re.compile(rf"""([\w.-]+)[^;]*; *extra == ['"]{extra}['"]""")
    needed = [match[1] for line in metadata.requires("tercet") or () if (match := pattern.fullmatch(line))]
    missing = [name for name in needed if not any(metadata.distributions(name=name))]
    if missing:
        raise StartupError(
            f"this command needs Tercet's `{extra}` extra: install 'tercet[{extra}]' "
            f"(missing: {', '.join(missing)})"
        )
