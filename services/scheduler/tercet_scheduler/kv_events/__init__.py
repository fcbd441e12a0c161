"""Publishes the prefix cache's contents as vLLM's KV events, for a router in front of several cells."""
