"""Tokenizers of bytes around the chat templates that the installed TRL ships."""

import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

FOLDER = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c(?:begin|end)▁of▁sentence\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
ORDINARY = r"<\uff5c[\w▁]+\uff5c>|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"
FURTHER = {"llama3": ["<|python_tag|>", "<|eom_id|>"], "gptoss": ["<|constrain|>"], "glm": ["[gMASK]", "<sop>"]}
"""The special tokens that `SPECIAL` doesn't find in a family's templates."""


def tokenizer_of(name):
    """As in a base model, its only stop token is one that the template doesn't use between turns."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    bytewise = Tokenizer(
        models.BPE({each: i for i, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    further = [token for family, tokens in FURTHER.items() if name.startswith(family) for token in tokens]
    bytewise.add_special_tokens(sorted({"<bos>", "<eos>", *further, *re.findall(SPECIAL, source)}))
    ordinary = {token for token in re.findall(ORDINARY, source) if bytewise.token_to_id(token) is None}
    bytewise.add_tokens([AddedToken(token, normalized=True) for token in sorted(ordinary)])
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


def save_model(folder, name, stops=(), response_template=None):
    """Writes all but the weights. Returns the tokenizer."""
    tokenizer = tokenizer_of(name)
    tokenizer.response_template = response_template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = tokenizer.convert_tokens_to_ids(["<eos>", *stops])
    LlamaConfig(vocab_size=len(tokenizer), eos_token_id=ends, max_position_embeddings=8192, **sizes).save_pretrained(
        folder
    )
    return tokenizer
