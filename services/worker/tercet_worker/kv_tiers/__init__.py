"""Copies of KV blocks in host memory and on a disk, each named by its KV cache group and its hash."""
