"""Jobs on the tool-use example's model with a given environment, and episodes whose replies are given."""

import asyncio

from trimtab.config.job import load_job
from trimtab.config.job_data import load_training_data
from trimtab.config.shipped import shipped_folder
from trimtab.data.model_files import read_model_info
from trimtab.preflight.environment_trial import rehearsal

EXAMPLE = shipped_folder("examples") / "tool-use"


def job_with(folder, code, *overrides, model=EXAMPLE / "model", data=EXAMPLE / "train.jsonl"):
    """The job has whichever of `Env`, `TOOLS` and `score` the code defines."""
    (folder / "env.py").write_text(code)
    lines = [f'model.name = "{model}"', f'data.path = "{data}"', "rollout.max_tokens = 400"]
    lines += ['environment.factory = "env.py:Env"'] * ("Env" in code)
    lines += ['environment.tools = "env.py:TOOLS"'] * ("TOOLS" in code)
    lines += ['reward.function = "env.py:score"'] * ("def score" in code)
    (folder / "job.toml").write_text("\n".join(lines))
    return load_job(folder / "job.toml", overrides)


def rehearse(job, play):
    """Await `play(rehearsal, dataset)`, and return its result once every environment has been closed."""

    async def main():
        async with rehearsal(job, read_model_info(job.model.name)) as trial:
            return await play(trial, load_training_data(job))

    return asyncio.run(main())


async def episode(trial, dataset, replies, row=0):
    """Return the prompt's tokens, the later tokens, their loss mask, the answers, and the scores."""
    tokens, mask, answers = [], [], []
    async with trial.episode(dataset, row) as (number, prompt):
        for text in replies:
            reply = trial.runner.tokens.tokenizer.encode(text, add_special_tokens=False)
            answers.append(await trial.runner.answer(number, 0, reply))
            added = answers[-1].tokens or []
            tokens, mask = tokens + reply + added, mask + [1] * len(reply) + [0] * len(added)
            if not added:
                break
        return prompt, tokens, mask, answers, await trial.score_in_parts(dataset, row, [text], [tokens], "", number)
