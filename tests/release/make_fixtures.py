"""Made each release's files, with the code of that commit. It is kept as a record of how, and to freeze the next.

A release's folder holds only its written inputs at the start. The script needs an empty /srv, which a private mount
namespace provides:

    unshare -rm sh -c 'mount -t tmpfs none /srv && .venv/bin/python -m tests.release.make_fixtures COMMIT'
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.trimtab.commands import ROOT, Command, settings, trimtab, wait_for_steps

HOME = Path("/srv/trimtab-release")
TOKENS = ["<pad>", "<eos>", *"0123456789+="]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

REWARD = '''def score(response: str, answer: str) -> float:
    """The share of the response's digits that are at most the answer, so that even a random model's rewards vary."""
    return sum(each.isdigit() and each <= answer for each in response) / max(len(response), 1)
'''

JOB = """[model]
name = "model"
dtype = "float32"

[data]
path = "train.jsonl"

[eval]
path = "held-out.jsonl"
every_steps = 10

[reward]
function = "rewards.py:score"

[rollout]
engine = "torch"
group_size = 4
max_tokens = 12
max_concurrency = 64

[train]
steps = 1000
learning_rate = 2e-3
keep_checkpoints = 1
seed = 7

[start]
trainers = 1
batch_groups = 4
max_staleness = 2
concurrency = 8

[cluster]
device = "cpu"
slots = 3
cpu_share = 1.0
"""

SCENARIO = """gpus = 16
profile = { base = "h100-qwen3-8b", move_s = 12.0, decode = "curve.toml" }
group_size = 4
max_tokens = 4096
target_progress = 6

[start]
trainers = 4
batch_groups = 8

[[phase]]
at = 0.0
prompt_tokens = 300
response_tokens = 600
noise_scale_groups = 16
bias_per_lag = 0.01

[[phase]]
at = 1.0
response_tokens = 1500

[[event]]
at = 0.5
decode_slowdown = 1.2
"""

SLUGGISH_POLICY = """# A poor base on purpose, so that tuning finds other numbers.
[guards]
persist_steps = 8
urgent_gain = 1.0
max_change_factor = 1.3
"""


def write_model():
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = LlamaConfig(vocab_size=len(TOKENS), max_position_embeddings=64, **SIZES, **ids)
    LlamaForCausalLM(config).save_pretrained("model")
    characters = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="<pad>"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>").save_pretrained("model")


def write_inputs():
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"prompt": f"{a}+{b}=", "answer": str((a + b) % 10)}) + "\n" for a, b in pairs]
    loads = [(batch, batch * context) for batch in (1, 8, 32, 64, 128) for context in (500, 2000)]
    table = [f"{batch},{kv},{8 + 0.07 * batch + 5e-5 * kv:.3f}\n" for batch, kv in loads]
    files = {
        "train.jsonl": "".join(rows[:36]),
        "held-out.jsonl": "".join(rows[-12:]),
        "rewards.py": REWARD,
        "job.toml": JOB,
        "scenario.toml": SCENARIO,
        "base-policy.toml": SLUGGISH_POLICY,
        "latency.csv": "".join(["batch,kv_tokens,latency_ms\n", *table]),
    }
    for name, text in files.items():
        Path(name).write_text(text)
    shutil.copy(ROOT / "examples/own_loop.py", "own_loop.py")


def succeed(*arguments):
    command = trimtab(*arguments)
    assert command.status == 0, command.stderr
    print(command.stdout, flush=True)


def bench():
    succeed("bench", "job.toml", "--out=profile.toml", "--run-folder=/srv/bench", *settings(cluster__slots=2))


def make_full_run(steps, *arguments):
    two_ranks = settings(start__trainers=2, cluster__min_trainers=2, cluster__profile="profile.toml")
    full = Command("run", "job.toml", "--out=full-run", *two_ranks, *arguments)
    wait_for_steps(full, HOME / "full-run", steps)
    full.process.send_signal(signal.SIGTERM)
    assert full.wait().status == 130, full.stderr
    latest = max(HOME.glob("full-run/checkpoints/*"))
    assert len(list(latest.glob("*.distcp"))) == 2, "the controller moved a slot; try again"


def make_simulations():
    succeed("calibrate", "latency.csv", "--out=curve.toml")
    succeed("calibrate", "full-run", "--out=calibrated.toml")
    succeed("simulate", "scenario.toml", "--out=simulated-run", *settings(target_progress=12))
    succeed("tune", "scenario.toml", "--policy=base-policy.toml", "--out=tuned.toml", "--trials=6", "--seeds=1")


def make_0f06efd():
    bench()
    make_full_run(30)
    lora = settings(model__lora_rank=2, train__steps=24, train__learning_rate=1e-2, start__trainers=2)
    succeed("run", "job.toml", "--out=lora-run", *lora)
    make_simulations()


def write_chat_model():
    """A random model with the tokenizer of the `tool-use` example, which has a chat template and finds tool calls."""
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "examples/tool-use/model")
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **SIZES, **ids)).save_pretrained("chat-model")
    tokenizer.save_pretrained("chat-model")


def make_study():
    succeed("run", "mixed-job.toml", "--study=study.db", "--out=mixed-run")
    succeed("run", "mixed-job.toml", "--study=study.db", "--out=/srv/second-trial")


def run_programs():
    for program in ("steered_loop.py default 24", "steered_loop.py autopilot 24", "trl_script.py 8"):
        subprocess.run([sys.executable, *f"programs/{program}".split()], check=True)
    for file in ("README.md", "checkpoint-8/training_args.bin"):  # TRL's own, and not read by a resume
        Path("trl-output", file).unlink(missing_ok=True)


def make_d3a4807():
    write_chat_model()
    bench()
    keeping = settings(train__learning_rate=3e-4, eval__every_steps=4, train__keep_model_every_steps=6)
    make_full_run(13, "--policy=autopilot", *keeping)
    succeed("run", "agent-job.toml", "--out=lora-run")
    make_study()
    make_simulations()
    succeed("tune", "full-run", "--policy=autopilot", "--out=warm.toml", "--trials=0")
    run_programs()
    for file in ("tuned.plots.html", "warm.db"):  # nothing reads the one, and the other has no trial
        Path(file).unlink()


def main(commit):
    source = ["controller", "sampler", "trainer", "trimtab", "examples", "policies", "profiles"]
    subprocess.run(["git", "diff", "--quiet", commit, "--", *source], cwd=ROOT, check=True)
    target = Path(__file__).with_name(commit)
    assert not (target / "full-run").exists(), f"{target} is never made again"
    os.chdir(shutil.copytree(target, HOME))
    os.environ |= {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    write_model()
    write_inputs()
    {"0f06efd": make_0f06efd, "d3a4807": make_d3a4807}[commit]()
    shutil.copytree(HOME, target, dirs_exist_ok=True)


if __name__ == "__main__":
    main(sys.argv[1])
