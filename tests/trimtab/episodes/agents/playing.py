"""Groups played through the real runner, host and endpoint, with the replies sampled or given."""

from array import array

from sampler.engine import EngineConfig
from sampler.torch_engine import TorchEngine
from tests.trimtab.episodes.environments.rehearsing import EXAMPLE, job_with, rehearse
from trimtab.data.model_files import read_model_info
from trimtab.episodes.runner import Problem
from trimtab.episodes.turns import Ask, Reply
from trimtab.live.episode import Episode, finish_group
from trimtab.live.group_store import StoredGroup

LOOK = '<call>{{"name": "look", "arguments": {{"box": "{}"}}}}</call></turn>'


def agent_job(folder, code, *keys, **more):
    """The code defines `run`, and may import the example's files."""
    code = f"import sys\nsys.path.append({str(EXAMPLE)!r})\n{code}"
    return job_with(folder, code, "environment.agent=env.py:run", *keys, **more)


def sampled():
    """Replies from the example's model, on the real engine."""
    model = str(EXAMPLE / "model")
    engine = TorchEngine(EngineConfig(model, "cpu", "float32", 1.0, read_model_info(model).stop_tokens, 512, 4))

    def reply(turn, *_):
        engine.submit(turn)
        while engine.busy:
            engine.step()

    return reply


def given(*scripts):
    """Each episode gets the replies of its own script, and then the last of them over and over."""
    left = [list(script) for script in scripts]

    def reply(turn, runner, episode):
        text = left[episode].pop(0) if len(left[episode]) > 1 else left[episode][0]
        tokens = runner.tokens.tokenizer.encode(text, add_special_tokens=False)
        turn.tokens += array("i", tokens)
        turn.logprobs += array("f", [-1.0] * len(tokens))
        turn.versions += array("i", [0] * len(tokens))
        turn.loss_mask += bytes([1] * len(tokens))

    return reply


async def play(trial, dataset, reply, size=1, number=1):
    """Return the scored group, and the turns as the sampler saw them."""
    runner, group, turns = trial.runner, StoredGroup(0, 0, {}), []
    episodes = [Episode(0, index) for index in range(size)]
    try:
        events = await runner.begin(number, Problem.of(dataset, 0), size)
        while True:
            for event in events:
                episode = episodes[event.episode]
                if not isinstance(event, Ask):
                    episode.end(event, 0)
                    continue
                turns.append(turn := episode.turn_for(event, len(turns), 0))
                reply(turn, runner, event.episode)
                episode.add(event.segment, turn)
                await runner.reply(number, Reply(*event[:2], list(turn.tokens), list(turn.logprobs), turn.cut_off))
            if all(episode.ending for episode in episodes):
                break
            events = await runner.events(number)
        finish_group(group, episodes)
        group.set_rewards((await trial.score_in_parts(dataset, 0, [""] * size, None, "", number)).rewards)
        return group, turns
    finally:
        await runner.close(number)


def played(job, reply, size=1):
    return rehearse(job, lambda trial, dataset: play(trial, dataset, reply, size))
