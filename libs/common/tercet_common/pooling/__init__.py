"""Pooling models, which turn a whole input into a vector or into scores. Nothing here imports torch."""
