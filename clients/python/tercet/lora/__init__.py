"""LoRA adapters for `tercet.LLM`, under the module name that vLLM has for them."""
