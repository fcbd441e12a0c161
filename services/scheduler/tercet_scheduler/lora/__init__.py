"""LoRA adapters by name: how they are read, checked, loaded and unloaded."""
