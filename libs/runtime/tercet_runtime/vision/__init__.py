"""A vision tower as the worker sees it. Nothing here imports vLLM, so a warm start needs none.

A tower encodes one view at a time: a whole image, a tile or a crop. It cuts the view into patches, and merges
those into features, each of which takes the place of one token's embedding.
"""
