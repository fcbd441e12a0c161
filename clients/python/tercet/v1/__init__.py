"""Stubs generated from protos/tercet/v1 by `make protos`."""
