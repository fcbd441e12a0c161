"""Runs what compose.yaml describes where there is no Docker engine: `python -m deploy.rehearse`."""
