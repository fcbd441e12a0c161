"""Why an adapter is not loaded."""


class AdapterError(Exception):
    """Its message can follow "the adapter cannot be loaded:"."""


class OutsideError(AdapterError):
    """A path leads out of the folder that adapters are confined to."""
