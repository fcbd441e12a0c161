"""What vLLM's example scripts import beside `LLM`, under the same module names."""
