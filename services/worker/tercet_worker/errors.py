"""Why a step stream ends early."""


class ProtocolError(Exception):
    """A message breaks the rules of worker.proto. None of it has run."""


class StepFailedError(Exception):
    """A step failed on the device. Its donated arrays are gone, so the worker cannot go on."""


class DrainTimeoutError(Exception):
    """The worker is stopping, and the scheduler has not closed the stream in time."""


class TransferError(Exception):
    """Blocks could not be offered or pulled. The stream goes on, and the scheduler recomputes them."""
