"""Random adapters that peft makes, and the logits that peft gives with them."""

import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from tests.support.checkpoints import auto_class

BASE = "__base__"  # As peft names it.


class PeftAdapters:
    def __init__(self, model_folder, folder, configs):
        """`configs` has the arguments of each one's LoraConfig, by its name, and maybe a `dtype` to save."""
        model = auto_class(AutoConfig.from_pretrained(model_folder)).from_pretrained(
            model_folder, dtype="float32", attn_implementation="eager"
        )
        self.folders = {name: folder / name for name in configs}
        generator = torch.Generator().manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            for index, (name, config) in enumerate(configs.items()):
                config = {"target_modules": "all-linear"} | config
                dtype = getattr(torch, config.pop("dtype", "float32"))
                if index:
                    model.add_adapter(name, LoraConfig(task_type="CAUSAL_LM", **config))
                else:
                    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config), name)
                for key, parameter in model.named_parameters():
                    if f".{name}." in key:
                        parameter.data = parameter.data.normal_(0, 0.15, generator=generator).to(dtype)
            model.save_pretrained(folder, save_embedding_layers=False)
        self.model = model.float().eval()

    def logits(self, name, token_ids):
        """float32 [len(token_ids), vocabulary]."""
        with torch.no_grad():
            output = self.model(torch.tensor([token_ids]), use_cache=False, adapter_names=[name])
        return output.logits[0].numpy()
