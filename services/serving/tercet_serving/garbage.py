"""Keeps Python's garbage collector out of the way of steps."""

import gc

# A step's objects live until it is answered. Below this many, they die before any collection looks at them.
_YOUNG_OBJECTS = 50_000


def tune_collector() -> None:
    """It speeds imports and tracing. Call it again after them, to keep full collections from the steps."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
