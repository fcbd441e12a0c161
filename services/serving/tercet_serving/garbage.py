"""Keeps Python's garbage collector out of the way of steps."""

import gc

# A step's objects live until it is answered. Below this many, they die before any collection looks at them.
_YOUNG_OBJECTS = 50_000


def tune_collector() -> None:
    """Call it once libraries are loaded, or a full collection would walk them between two steps."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
