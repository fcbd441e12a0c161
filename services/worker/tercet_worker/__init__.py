"""The worker: one replica of a model, running the steps that a scheduler plans."""
