"""Reads a model's tokenizer and config without its weights, and downloads the weights when they are needed."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.data.memory import ModelShape, shape_of
from trimtab.data.size_limits import MAX_SETTINGS_BYTES
from trimtab.data.text import read_text
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: Any
    stop_tokens: frozenset[int]
    max_positions: int | None
    shape: ModelShape | None
    """None for a model that isn't Llama-like, whose memory can't be predicted."""
    fingerprint: str
    """A description of the architecture, which stays the same when the model's folder is moved."""
    config: Any
    """The text model's config."""
    whole_config: Any = None

    @property
    def beyond_shapes(self) -> dict[str, Any]:
        """The parts of the architecture that neither `fingerprint` nor the shapes of the weights show."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        keys = ("num_attention_heads", "hidden_act", "num_experts_per_tok")
        return {key: getattr(self.config, key, None) for key in keys} | {"rope_theta": rope.get("rope_theta")}

    def overrides(self, context_tokens: int) -> dict[str, Any]:
        """Return the changes to the config under which a token's probability depends only on the tokens before it.

        LongRoPE has two sets of factors, and `transformers` picks one for each pass, by the longest sequence in it. As
        in vLLM, a run whose sequences can pass the original length uses the long set throughout.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope" or context_tokens <= rope["original_max_position_embeddings"]:
            return {}
        long = {f"short_{key}": rope[f"long_{key}"] for key in ("factor", "mscale") if f"long_{key}" in rope}
        return {"rope_parameters": rope | long}


def check_model_folder(name: str) -> None:
    if Path(name).is_absolute() and not (Path(name) / "config.json").is_file():
        raise InputError(f"model.name: {name} is not a folder with a config.json in it")


def read_model_info(name: str, revision: str | None = None, template_file: str | None = None) -> ModelInfo:
    template = read_chat_template(template_file)
    with heavy_imports():
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer = load_tokenizer(name, revision, template)
    except Exception as error:  # the hub's client and transformers raise many kinds
        at = f" at revision {revision!r}" if revision else ""
        raise InputError(
            f"model.name: can't load {name!r}{at} as a folder or a hub name: {_first_line(error)}"
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"model.name: {name!r} is a {config.model_type} model, not a causal language model")
    text_config = config.get_text_config(decoder=True)
    stops = [tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None)]
    with contextlib.suppress(OSError):
        stops.append(GenerationConfig.from_pretrained(name, revision=revision or "main").eos_token_id)
    tokens = [token for stop in stops for token in (stop if isinstance(stop, list) else [stop])]
    shape = None
    with contextlib.suppress(KeyError, TypeError):
        shape = shape_of(config.to_dict())
    layers = getattr(text_config, "num_hidden_layers", "?")
    hidden = getattr(text_config, "hidden_size", "?")
    vocabulary = getattr(text_config, "vocab_size", "?")
    return ModelInfo(
        tokenizer=tokenizer,
        stop_tokens=frozenset(token for token in tokens if token is not None),
        max_positions=getattr(text_config, "max_position_embeddings", None),
        shape=shape,
        fingerprint=f"{config.model_type}, {layers} layers of {hidden}, {vocabulary} tokens",
        config=text_config,
        whole_config=config,
    )


def read_chat_template(file: str | None) -> str | None:
    template = read_text(Path(file), MAX_SETTINGS_BYTES) if file else None
    if template is not None and not template.strip():
        raise InputError(f"model.chat_template: {file} is empty")
    return template


def load_tokenizer(name: str, revision: str | None = None, template: str | None = None) -> Any:
    from transformers import AutoTokenizer

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or its threads would take the slots' cores
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if template:
        tokenizer.chat_template = template
    return tokenizer


def local_weights(name: str, revision: str | None = None) -> str:
    """Return a local folder with the model, downloading it if need be. Other nodes pass the driver's revision."""
    from huggingface_hub import snapshot_download

    try:
        files = ["*.json", "*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
        folder = name if Path(name).is_absolute() else snapshot_download(name, revision=revision, allow_patterns=files)
    except Exception as error:
        raise InputError(f"model.name: can't download {name!r}: {_first_line(error)}") from error
    if not any(Path(folder).glob("*.safetensors")):
        raise InputError(f"model.name: {name!r} has no weights in safetensors format, the only one that Trimtab loads")
    return folder


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
