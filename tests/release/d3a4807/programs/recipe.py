"""The loss and the advantage of docs/recipes.md, and a loss that reads all else that the page names."""


def loss(inputs):  # a trainer.loss.LossInputs
    ratios = (inputs.logprobs - inputs.sampler_logprobs).exp()
    return -ratios.clamp(max=3) * inputs.advantages, {"ratio": ratios}


def advantage(rewards, lengths):  # lengths is optional
    return [reward - max(rewards) for reward in rewards]


def pooled_loss(inputs):
    assert inputs.sequences.shape == inputs.reference_logprobs.shape == inputs.sequence_sum(inputs.logprobs).shape
    ratios = inputs.sequence_mean(inputs.logprobs - inputs.sampler_logprobs).exp()
    return -ratios.clamp(1 - inputs.config.clip_low, 1 + inputs.config.clip_high) * inputs.advantages
