"""The controller in a training loop of your own: `python examples/own_loop.py`.

A small policy learns by REINFORCE which of ten actions pays in each state. Its starting batch is far too large. The
lines that are marked `# steering` are all that Trimtab adds, and they get it to the target several times sooner. Those
marked `# gain` measure what each step gained. This loop has no lag, so they hold a few groups back for a step.
"""

import sys
import time
from typing import NamedTuple

import torch

from trimtab.control import Controller  # steering
from trimtab.integrations.torch import GradientNoise, RewardGain  # steering

GROUP_SIZE, MICRO_BATCH_GROUPS, BATCH_GROUPS = 8, 128, 32_768
LEARNING_RATE, TARGET_REWARD = 5e-3, 0.8


class Groups(NamedTuple):
    """Each tensor has a row for each group."""

    states: torch.Tensor
    actions: torch.Tensor
    logprobs: torch.Tensor
    rewards: torch.Tensor


def sample(policy: torch.nn.Module) -> Groups:
    """Sample a micro-batch. The action that pays is the place of the state's largest number."""
    states = torch.randn(MICRO_BATCH_GROUPS, 10)
    logprobs = policy(states).log_softmax(dim=1)
    actions = logprobs.exp().multinomial(GROUP_SIZE, replacement=True)
    rewards = (actions == states.argmax(dim=1, keepdim=True)).float()
    return Groups(states, actions, logprobs.gather(1, actions), rewards)


@torch.no_grad()
def add_held_back(gain: RewardGain, policy: torch.nn.Module, held: Groups, lag: int) -> None:  # gain
    """Here a response is one action, so it is a row of one token."""
    now = policy(held.states).log_softmax(dim=1).gather(1, held.actions).view(-1, 1)
    gain.add(now, held.logprobs.view(-1, 1), torch.ones_like(now), held.rewards, lag=lag)


def train(policy_name: str) -> None:
    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(10, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    knobs = {"batch_groups": BATCH_GROUPS}  # steering
    controller = Controller(
        policy_name, knobs=knobs, batch_multiple=2 * MICRO_BATCH_GROUPS, learning_rate=LEARNING_RATE
    )  # steering
    noise = GradientNoise(optimizer)  # steering
    gain, held, gained = RewardGain(), sample(policy), 0.0  # gain
    started, rewards = time.perf_counter(), []
    while not rewards or rewards[-1] < TARGET_REWARD:
        began, groups = time.perf_counter(), controller.knobs.batch_groups  # steering
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * controller.learning_rate_scale  # steering
        add_held_back(gain, policy, held, lag=min(controller.steps, 1))  # gain
        held = sample(policy)  # gain
        count, reward = groups // MICRO_BATCH_GROUPS, 0.0
        for _ in noise.over(range(count), groups):  # steering
            batch = sample(policy)
            advantages = batch.rewards - batch.rewards.mean(dim=1, keepdim=True)
            (-(advantages * batch.logprobs).mean() / count).backward()
            reward += batch.rewards.mean().item() / count
        optimizer.step()
        optimizer.zero_grad()
        rewards.append(reward)
        measured = gain.take()  # gain
        gained += measured.get("reward_gain", 0.0)  # gain
        controller.step(step_s=time.perf_counter() - began, rewards=reward, **noise.signals, **measured)  # steering
    print(f"The reward reached {rewards[-1]:.2f} after {len(rewards)} steps and {time.perf_counter() - started:.1f} s.")
    print(f"It rose by {rewards[-1] - rewards[0]:.2f}, and the measured gains add up to {gained:.2f}.")  # gain


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "default")  # try `static` too
