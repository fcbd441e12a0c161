"""Turns the inputs of a pooling model into token ids, as sentence-transformers does."""
