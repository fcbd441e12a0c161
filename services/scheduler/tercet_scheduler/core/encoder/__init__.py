"""Decides when a worker decodes an image, when its tower encodes a view, and where the features are kept."""
