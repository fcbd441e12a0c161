"""A step stream's connection to one drafter, wherever that runs."""

import logging
from abc import ABC, abstractmethod
from typing import ClassVar, NoReturn

from tercet_worker.spec_decode.session import Session

logger = logging.getLogger(__name__)

MAX_DETAIL_CHARACTERS = 500


class DrafterLink(ABC):
    is_shared: ClassVar[bool]  # Whether other workers use the drafter too, so that it can follow a hand-over.

    def __init__(self, name: str) -> None:
        self._name = name  # In logs.
        self._last_warning = ""
        self.session: Session | None = None  # While it is open.
        self.detail = "it has not answered yet"  # Its method, or why it is not live.

    @property
    def is_live(self) -> bool:
        return self.session is not None

    @abstractmethod
    async def keep_open(self) -> NoReturn:
        """Carry the session's batches and answers, and open a new session after each failure."""

    def _lose(self, reason: str, *, expected: bool = False, error: Exception | None = None) -> None:
        if self.session is not None:
            self.session.close()
        self.session = None
        self._report(reason, expected=expected, error=error)

    def _report(self, reason: str, *, expected: bool = False, error: Exception | None = None) -> None:
        """Say why the drafter is not live. The warning comes once, with the traceback of any `error`."""
        self.detail = reason[:MAX_DETAIL_CHARACTERS]
        if not expected and self.detail != self._last_warning:
            self._last_warning = self.detail
            logger.warning("Going on without %s: %r", self._name, self.detail, exc_info=error)
