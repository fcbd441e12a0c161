"""The asyncio shell that connects the core to workers and to those who wait for tokens."""
