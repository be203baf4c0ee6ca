import asyncio

import pytest

from controller.policy import Policy
from trimtab.config.job import load_job
from trimtab.episodes.rewards.pool import RewardPool
from trimtab.live.group_store import GroupStore
from trimtab.live.launch import checked_job
from trimtab.live.scoring import Scoring


@pytest.mark.parametrize(("reward", "warnings"), [("0.0", 1), ("len(response)", 0)])
def test_it_warns_once_when_nearly_every_group_has_equal_rewards(job, reward, warnings):
    (job.parent / "rewards.py").write_text(f"def score(response):\n    return {reward}")
    checked, said = checked_job(load_job(job), Policy()), []
    groups = GroupStore(2, 8)

    async def score_groups():
        scoring = Scoring(RewardPool(checked.job.reward.function, 1, 60), checked.train, checked.job, said.append)
        await scoring.pool.start()
        for number in range(60):
            groups.add(number, number, checked.train.tokenize(number))
            for rollout in (rollouts := groups.place(number, slot=0)):
                rollout.append(5, -1.0, 0)
                rollout.text = "5" * rollout.index
            await scoring.score(*groups.finish(rollouts))
        await scoring.pool.stop()

    asyncio.run(score_groups())
    assert len(said) == warnings
    assert all("equal rewards" in line for line in said)
