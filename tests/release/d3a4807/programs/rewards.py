"""A reward in each convention of docs/data.md. Each pays 1 for the answer."""


def own(prompt, response, answer, row, prompt_text):
    assert prompt == row["prompt"] == prompt_text
    return float(response.strip() == str(answer))


async def judge(response, answer):
    return float(response == answer)


def verl(data_source, solution_str, ground_truth, extra_info):
    return {"score": float(solution_str == ground_truth)}


def verl_batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(given == truth) for given, truth in zip(solution_strs, ground_truths)]


def trl(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("tokens", len(completion_ids[0]) + trainer_state.global_step)
    log_extra("prompt", prompts)
    return [float(given == truth) for given, truth in zip(completions, answer)]
