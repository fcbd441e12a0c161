"""LoRA adapters: their slots on the device, and how they get there."""
