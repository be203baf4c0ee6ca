"""The model that training starts from."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from trainer.adapters import adapted_modules, read_adapter
from trainer.config import Lora, TrainerConfig

NAMED_WEIGHTS = 8


class IncompleteModel(Exception):
    """The model's files lack weights that its config calls for. `transformers` would leave them random."""


def pretrained(config: TrainerConfig) -> Any:
    """Load the model. Its weights are memory-mapped, so a rank uses memory only for the rows that it copies.

    If `transformers` has to convert the files as it loads them, every rank reads them whole.
    """
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        config.model,
        dtype="auto",
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **config.overrides,
    )
    model, loading = loaded
    misshapen = [name for name, *_ in loading["mismatched_keys"]]
    for problem, names in (("lack", loading["missing_keys"]), ("have the wrong shape for", misshapen)):
        if names:
            listed = ", ".join(sorted(names)[:NAMED_WEIGHTS]) + (", ..." if len(names) > NAMED_WEIGHTS else "")
            raise IncompleteModel(f"the files in {config.model} {problem} {len(names)} of its weights: {listed}")
    torch.manual_seed(config.step.seed)  # every rank takes its rows of an adapter from the same random start
    adapted = with_adapter(model, config.lora)
    if config.lora and config.lora.start:
        for name, weight in read_adapter(config.lora.start).items():
            adapted.get_parameter(name).data = weight.float()
    return adapted.eval()  # dropout would make our log-probabilities differ from the sampler's


def trained_shapes(folder: str, lora: Lora | None, revision: str | None = None) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight that a run on this model trains, without reading any into memory."""
    config = AutoConfig.from_pretrained(folder, revision=revision)
    if getattr(config, "tie_word_embeddings", False) and not lora:  # the head is tied only if the files agree
        disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(
            folder, revision=revision, dtype="auto", use_safetensors=True, ignore_mismatched_sizes=True
        )
    else:
        with torch.device("meta"):
            model = with_adapter(AutoModelForCausalLM.from_config(config), lora)
    return {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that belong in the model's files but are never trained, such as a router's bias."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def has_fused_experts(model: nn.Module) -> bool:
    """Whether it is a mixture of experts, whose experts `transformers` stacks into one tensor for each layer."""
    return any(weight.dim() == 3 and "experts" in name for name, weight in model.named_parameters())


def adapter_config(lora: Lora, modules: list[str] | None = None) -> Any:
    """The adapter goes on the named modules, or else on every linear layer but the head."""
    from peft import LoraConfig, TaskType

    alpha: Any = lora.alpha
    return LoraConfig(
        task_type=TaskType.CAUSAL_LM, r=lora.rank, lora_alpha=alpha, target_modules=modules or "all-linear"
    )


def with_adapter(model: Any, lora: Lora | None) -> Any:
    """Stacked experts and their routers aren't linear layers, so they stay frozen, whatever peft would choose."""
    if lora:
        from peft import inject_adapter_in_model

        head = model.get_output_embeddings()
        linear = [name for name, module in model.named_modules() if type(module) is nn.Linear and module is not head]
        modules = linear if has_fused_experts(model) else None
        if lora.start:
            modules = adapted_modules(list(read_adapter(lora.start)))
        inject_adapter_in_model(adapter_config(lora, modules), model)
    return model
