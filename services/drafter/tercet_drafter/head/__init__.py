"""Drafts with an EAGLE3 head, from the target's hidden states. Enter through `loading`."""
