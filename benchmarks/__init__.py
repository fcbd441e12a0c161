"""Measures Tercet against its peers and against itself. docs/benchmarks.md gives the method."""
