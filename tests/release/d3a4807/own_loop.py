"""The controller in a training loop of your own: `python examples/own_loop.py`.

A small policy learns by REINFORCE which of ten actions pays in each state. Its starting batch is far too large. The
lines that are marked `# steering` are all that Trimtab adds, and they get it to the target several times sooner.
"""

import sys
import time

import torch

from trimtab.control import Controller  # steering
from trimtab.integrations.torch import GradientNoise  # steering

GROUP_SIZE, MICRO_BATCH_GROUPS, BATCH_GROUPS = 8, 128, 32_768
LEARNING_RATE, TARGET_REWARD = 5e-3, 0.8


def loss_and_reward(policy: torch.nn.Module) -> tuple[torch.Tensor, float]:
    """Sample a micro-batch. The action that pays is the place of the state's largest number."""
    states = torch.randn(MICRO_BATCH_GROUPS, 10)
    choices = torch.distributions.Categorical(logits=policy(states))
    actions = choices.sample((GROUP_SIZE,))
    rewards = (actions == states.argmax(dim=1)).float()
    return -((rewards - rewards.mean(dim=0)) * choices.log_prob(actions)).mean(), rewards.mean().item()


def train(policy_name: str) -> None:
    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(10, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    knobs = {"batch_groups": BATCH_GROUPS}  # steering
    controller = Controller(
        policy_name, knobs=knobs, batch_multiple=2 * MICRO_BATCH_GROUPS, learning_rate=LEARNING_RATE
    )  # steering
    noise = GradientNoise(optimizer)  # steering
    started, reward, steps = time.perf_counter(), 0.0, 0
    while reward < TARGET_REWARD:
        began, groups = time.perf_counter(), controller.knobs.batch_groups  # steering
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * controller.learning_rate_scale  # steering
        count, reward, steps = groups // MICRO_BATCH_GROUPS, 0.0, steps + 1
        for _ in noise.over(range(count), groups):  # steering
            loss, mean = loss_and_reward(policy)
            (loss / count).backward()
            reward += mean / count
        optimizer.step()
        optimizer.zero_grad()
        controller.step(step_s=time.perf_counter() - began, rewards=reward, **noise.signals)  # steering
    print(f"The reward reached {reward:.2f} after {steps} steps and {time.perf_counter() - started:.1f} s.")


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "default")  # try `static` too
