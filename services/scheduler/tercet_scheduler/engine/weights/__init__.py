"""Keeps the workers of a cell on one version of the weights, and moves them to another."""
