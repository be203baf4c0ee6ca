"""Make the model and prompts of the `tool-use` example: `python tool_use.py`, about two minutes on one core.

The model first learns to follow a chain of boxes with the `look` tool, and to answer with the digit at its end:

    Find the digit from box c.   look(c) -> see f   look(f) -> 7   7

It then learns a bad habit: in place of any call it may guess. A guess is right one time in ten.
"""

import asyncio
import json
import random
import runpy
import string
from pathlib import Path

from pretraining import BATCH_SIZE, IGNORED_LABEL, Batch, pretrain, tiny_llama, word_tokenizer
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).resolve().parents[1] / "tool-use"
BOXES = runpy.run_path(str(EXAMPLE / "boxes.py"))
GUESS_CHANCE = 0.55
MARKS = ["<pad>", "<turn>", "</turn>"]
WORDS = ["user", "assistant", "tool", "Tools: ", "Find the digit from box ", "see ", "empty", "look", "box"]
WORDS += ["<call>", "</call>", '{"name": "', '", "arguments": {"', '": "', '"}}']
CHAT_TEMPLATE = """\
{%- if tools %}Tools: {{ tools | map(attribute="function.name") | join(" ") }}{% endif %}
{%- for message in messages %}<turn>{{ message.role }}:{{ message.content }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}</turn>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant:{% endif %}"""
RESPONSE_TEMPLATE = {
    "start_anchor": "<turn>assistant:",
    "defaults": {"role": "assistant"},
    "fields": {
        "content": {"close": "</turn>", "content": "text"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def make_tokenizer() -> PreTrainedTokenizerFast:
    pattern = "|".join(word.replace("{", r"\{").replace("}", r"\}") for word in WORDS)
    words = word_tokenizer([*MARKS, *WORDS, *string.printable[:95], "\n"], f"{pattern}|.|\n", unknown="?")
    words.add_special_tokens(MARKS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</turn>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def problem() -> dict:
    first = random.choice(BOXES["NAMES"])
    prompt = [{"role": "user", "content": f"Find the digit from box {first}."}]
    return {"prompt": prompt, "first": first, "length": random.randint(1, 3)}


async def conversation(guess_chance: float) -> list[dict]:
    row = problem()
    boxes = BOXES["Boxes"]()
    boxes.reset(**row)
    messages = row["prompt"]
    clue = row["first"]
    while not clue.isdigit() and random.random() > guess_chance:
        call = {"name": "look", "arguments": {"box": clue[-1]}}
        clue = await boxes.look(clue[-1])
        messages += [{"role": "assistant", "content": "", "tool_calls": [{"function": call}]}]
        messages += [{"role": "tool", "content": clue}]
    return [*messages, {"role": "assistant", "content": clue if clue.isdigit() else str(random.randrange(10))}]


def make_batch(tokenizer: PreTrainedTokenizerFast, guess_chance: float) -> Batch:
    conversations = [asyncio.run(conversation(guess_chance)) for _ in range(BATCH_SIZE)]
    tools = [BOXES["Boxes"]().look]
    tokens = tokenizer.apply_chat_template(conversations, tools, padding=True, return_tensors="pt").input_ids
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == tokenizer.pad_token_id, IGNORED_LABEL)}


def main() -> None:
    random.seed(0)
    tokenizer = make_tokenizer()
    model = tiny_llama(tokenizer, hidden_size=64, max_position_embeddings=512, tie_word_embeddings=True)
    pretrain(model, lambda: make_batch(tokenizer, 0.05), steps=900, peak_rate=2e-3)
    pretrain(model, lambda: make_batch(tokenizer, GUESS_CHANCE), steps=400, peak_rate=2e-3)
    model.save_pretrained(EXAMPLE / "model")
    tokenizer.save_pretrained(EXAMPLE / "model")
    (EXAMPLE / "train.jsonl").write_text("".join(json.dumps(problem()) + "\n" for _ in range(200)))


if __name__ == "__main__":
    main()
