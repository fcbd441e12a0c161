class BenchmarkError(Exception):
    """A run whose figures could not be trusted, and why."""
