"""Small real models, and the plainest way to get their log-probabilities."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

VOCABULARY = 67  # divides by neither 2 nor 3, so shards are uneven
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
FAMILIES = {
    "gpt2": {"num_attention_heads": 4},  # learned positions
    "qwen3": ATTENTION,
    "qwen3_moe": ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": ATTENTION | {"sliding_window": 6},
    "gemma2": ATTENTION | {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "bloom": {"num_attention_heads": 4},  # ALiBi
    "mamba": {},  # recurrent
}


def random_model(family):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family])).eval()


def random_llama(seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        initializer_range=0.08,
    )
    model = LlamaForCausalLM(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    return model


def plain_logprobs(model, prompt, response, temperature):
    logits = model(torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits.float() / temperature, -1)[range(len(response)), list(response)]
