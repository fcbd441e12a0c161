"""Names the adapter that a prompt runs with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder. It is read at its first use, or at every call with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False
