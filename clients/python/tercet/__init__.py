"""Client for Tercet, an LLM inference service."""
