"""What the fault benchmark does to a run's files: it tears them, and it changes the model."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

POISON = "!"


def add_poison(model: Path) -> None:
    """Give the quickstart's model a token that crashes any engine that reads it.

    The token also ends a response, so an engine that happens to write it never reads it.
    """
    config, tokenizer = (json.loads((model / name).read_text()) for name in ("config.json", "tokenizer.json"))
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    embedding = tensors["model.embed_tokens.weight"]
    head = tensors["lm_head.weight"]
    tensors["model.embed_tokens.weight"] = torch.cat([embedding, embedding[:1] * torch.nan])
    tensors["lm_head.weight"] = torch.cat([head, head[:1]])
    tokenizer["model"]["vocab"][POISON] = token = config["vocab_size"]
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": token + 1}))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [config["eos_token_id"], token]}))
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))


def narrower_model(model: Path, folder: Path) -> Path:
    """Return a copy of the model that differs only in the width of its feed-forward layers."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    tensors = load_file(model / "model.safetensors")
    width = config["intermediate_size"] // 2
    for name in [name for name in tensors if ".mlp." in name]:
        axis = 1 if "down_proj" in name else 0
        tensors[name] = tensors[name].narrow(axis, 0, width).contiguous()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": width}))
    return folder


def tear(run: Path) -> None:
    """Leave the files as a machine that lost power might."""
    for name in ("steps", "decisions", "faults"):
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 1\0\0')
    (run / "summary.json").write_text('{"format_version": 1, "sta')


def contents(folder: Path) -> dict[Path, str]:
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def limit_memory(folder: Path, most_tokens: int) -> str:
    """Return a setting under which torch's allocator fails in any of the trainer's passes that has more tokens.

    A real limit on the process would now and then hit one of Ray's threads first, and kill the worker.
    """
    (folder / "hungry.py").write_text(
        "import torch\n"
        "from trainer.loss import trust_region as loss\n"
        "def allocate(module, inputs):\n"
        f"    if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > {most_tokens}:\n"
        "        torch.empty(2**58 * torch.is_grad_enabled())\n"
        "torch.nn.modules.module.register_module_forward_pre_hook(allocate)\n"
    )
    return f"--set=algorithm.loss={folder}/hungry.py:loss"
