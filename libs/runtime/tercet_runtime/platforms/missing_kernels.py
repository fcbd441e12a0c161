"""Names in the log what a model runs in plain JAX, because its platform has no kernel for it."""

import logging

logger = logging.getLogger(__name__)

logged: list[str] = []  # The compilation cache keeps them for a warm start, which traces nothing.


def log_once(message: str) -> None:
    """Once, and not for each layer and bucket."""
    if message not in logged:
        logged.append(message)
        logger.warning("%s", message)
