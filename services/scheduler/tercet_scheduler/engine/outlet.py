"""Where the outputs of one front's requests go."""

from typing import TYPE_CHECKING, Protocol

from tercet_scheduler.engine.interface import EngineOutput

if TYPE_CHECKING:
    from tercet_scheduler.engine.request_state import RequestState


class Outlet(Protocol):
    """A front in another process, which takes most tokens in batches when it is ready for them.

    Until then they stay in their sequences, so a slow front costs the engine no memory for them.
    """

    has_new_tokens: "set[RequestState]"  # The engine adds to it, and the outlet empties it.

    def send(self, output: EngineOutput) -> None:
        """Take an output that is not batched: a sequence's first or last tokens, or any other event."""

    def note_new_tokens(self) -> None:
        """Hear that a step has added to `has_new_tokens`."""
