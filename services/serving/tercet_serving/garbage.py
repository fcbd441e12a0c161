"""Gives unused memory back, and otherwise keeps Python's garbage collector out of the way of steps."""

import asyncio
import ctypes
import gc

# A step's objects live until it is answered. Below this many, they die before any collection looks at them.
_YOUNG_OBJECTS = 50_000
_RETURN_SECONDS = 10


def tune_collector() -> None:
    """It speeds imports and tracing. Call it again after them, to keep full collections from the steps."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


async def keep_returning_memory(seconds: float = _RETURN_SECONDS) -> None:
    """glibc keeps the pages of what was freed: hundreds of megabytes after compiling, tens after a burst."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        await asyncio.sleep(seconds)
        gc.collect()
        if trim:
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
