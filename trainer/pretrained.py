"""The model that training starts from."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from trainer.config import Lora, TrainerConfig


def pretrained(config: TrainerConfig) -> Any:
    """Load the model. Its weights are memory-mapped, so a rank uses memory only for the rows that it copies."""
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype="auto", use_safetensors=True)
    if config.lora:
        from peft import inject_adapter_in_model

        torch.manual_seed(config.step.seed)  # every rank takes its rows from the same random start
        inject_adapter_in_model(adapter_config(config.lora), model)
    return model.eval()  # dropout would make our log-probabilities differ from the sampler's


def adapter_config(lora: Lora) -> Any:
    from peft import LoraConfig, TaskType

    alpha: Any = lora.alpha
    return LoraConfig(task_type=TaskType.CAUSAL_LM, r=lora.rank, lora_alpha=alpha, target_modules="all-linear")
