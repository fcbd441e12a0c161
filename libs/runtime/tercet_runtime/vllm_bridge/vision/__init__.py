"""Runs the vision towers of vLLM's multimodal classes, and feeds their features to the language model."""
