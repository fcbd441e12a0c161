"""The packages that `make` and the images leave out."""

import sys
from pathlib import Path

LIST = Path(__file__).parents[2] / "unused-packages.txt"


def unused_packages():
    """Returns the modules of each package, by the package's name."""
    entries = (line.partition("#") for line in LIST.read_text().splitlines())
    return {name.strip(): modules.split() for name, _, modules in entries if name.strip()}


def hide_unused_packages():
    """Makes them look uninstalled, so that any test fails whose path needs one."""
    for modules in unused_packages().values():
        for module in modules:
            sys.modules.setdefault(module, None)
