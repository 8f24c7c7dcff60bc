"""Adapters written by PEFT."""

import copy

import peft
import torch


def save_adapter(folder, base, seed=0, *, scale=1.0, **config):
    """Return PEFT's model as the oracle. `scale` applies to it, and not to what is saved."""
    settings = {"r": 5, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) / 10)
        model.save_pretrained(folder, save_embedding_layers=False)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter *= scale
    return model.eval()
