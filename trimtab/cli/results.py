"""Formats each command's result for the terminal."""

import textwrap
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.monitoring.formatting import WIDEST, counted, duration, latency_formula, summed_gain, with_error

SHOWN_ENDS = 1500
"""A long text is shown as this many characters from each of its ends."""
SHOWN_KEYS = 6

Table = list[tuple[str, ...]]


def dry_run(result: dict[str, Any]) -> str:
    warnings = result["warnings"]
    prompts = f"prompts in {result['prompt_column']!r}, " if result["prompt_column"] else ""
    lines = [
        "The job can run, but see the warnings below."
        if warnings
        else "The job, its data and its reward are in order.",
        f"  data     {result['rows']} rows; {prompts}answers in {result['answer_column']!r}",
        f"  answer   {result['first_answer']!r:.200}",
    ]
    if count := result["prompts_too_long"]:
        about = "" if result["prompts_too_long_exact"] else "about "
        lines.append(f"  left out {about}{count} prompts longer than data.max_prompt_tokens")
    if others := result["rows_left_out"] - count:
        lines.append(f"  left out {others} rows that have no answer or can't be used")
    algorithm = result["algorithm"]
    if algorithm["preset"] != "trimtab" or algorithm["kl_coef"]:
        lines.append("  recipe   " + ", ".join(f"{key} {value}" for key, value in algorithm.items()))
    lines.append(f"  layout   {result['layout']}")
    lines.append(
        f"  start    a learning rate of {result['learning_rate']:.3g}, and {result['batch_groups']} groups a step"
    )
    lines.append("\nThe model will see row 0 as:")
    lines += [*_quoted(result["rendered_prompt"]), *_trial_episode(result["trial_episode"])]
    return "\n".join([*lines, *_memory(result["memory"]), *_warnings(warnings)])


def _trial_episode(episode: dict[str, Any] | None) -> list[str]:
    if not episode:
        return []
    lines = []
    for tool in episode["tools"]:
        arguments = ", ".join(f"{name}={value!r}" for name, value in tool["arguments"].items())
        call = f"{tool['name']}({arguments})"
        outcome = "raised, and the model would read" if tool["failed"] else "returned"
        lines += [f"\nIn {tool['seconds']:.2g} s, {call} {outcome}:", *_quoted(tool["result"])]
    if "calls" in episode:
        made = f"the agent made {counted(episode['calls'], 'call')} in {counted(episode['segments'], 'segment')}"
        outcome = "failed" if "error" in episode else f"scored {episode['reward']:g}"
        lines.append(f"\nWith {episode['reply']!r} as every reply, {made}, and {outcome}.")
        for message in episode.get("messages", ()):
            lines += _quoted(f"{message['role']}: {message['content']}")
    elif "reply" in episode:
        if episode["observation"]:
            lines += [f"\nAfter the reply {episode['reply']!r}, the model would see:", *_quoted(episode["observation"])]
        lines.append(f"\nAn episode whose only reply is {episode['reply']!r} scores {episode['reward']:g}.")
    return lines


def _quoted(text: str) -> list[str]:
    if len(text) > 2 * SHOWN_ENDS:
        text = f"{text[:SHOWN_ENDS]}\n[...]\n{text[-SHOWN_ENDS:]}"
    return [f"  | {line if line.isprintable() else repr(line)[1:-1]}" for line in text.split("\n")]


def scores(result: dict[str, Any]) -> str:
    cells = ["failed" if score is None else f"{score:g}" for score in result["scores"]]
    rows: Table = [("row", "score"), *zip(map(str, result["rows"]), cells, strict=True)]
    lines = [
        f"{line}  {error or ''}".rstrip() for line, error in zip(_table(rows), ["", *result["errors"]], strict=True)
    ]
    scored = [score for score in result["scores"] if score is not None]
    mean = f", with a mean of {sum(scored) / len(scored):.3g}" if scored else ""
    return "\n".join([*lines, f"{len(scored)} of {len(cells)} responses were scored{mean}."])


def evaluation(result: dict[str, Any]) -> str:
    from trimtab.monitoring.readings import describe_coverage  # it needs `controller`, which `main` has to find first

    lines = [f"The held-out score of {result['model']}:"]
    for name, own in {"reward": result, **result.get("sets", {})}.items():
        error = "" if own["reward_error"] is None else f" with a standard error of {own['reward_error']:.3f}"
        score = "none" if own["reward_mean"] is None else f"{own['reward_mean']:.3f}{error}"
        lines.append(f"  {name:<12} {score}, on {counted(own['prompts'], 'prompt')}")
        lines += [f"  {'':<12} {coverage}"] if (coverage := describe_coverage(own)) else []
    lines += [f"  {f'pass@{k}':<12} {share:.3f}" for k, share in result["pass_at"].items()]
    return "\n".join([*lines, f"  run folder   {result['run_folder']}"])


def _warnings(warnings: list[str]) -> list[str]:
    return ["\nWarnings:", *(f"  - {warning}" for warning in warnings)] if warnings else []


def _memory(memory: dict[str, Any] | None) -> list[str]:
    if memory is None:
        return []
    each = f"each GPU's {memory['device_bytes'] / 1e9:.0f} GB" if memory["device_bytes"] else "host memory"
    fewest = f"{memory['trainers']} training; the trainer needs at least {memory['min_trainers']}"
    lines = [f"\nPredicted use of {each}, in GB ({fewest}):"]
    for role in ("trainer", "sampler"):
        parts = ", ".join(f"{name} {size / 1e9:.3g}" for name, size in memory[role].items())
        lines.append(f"  {role}  {sum(memory[role].values()) / 1e9:6.3g}: {parts}")
    return lines


def summary(result: dict[str, Any]) -> str:
    groups = ", ".join(f"{count} {fate.replace('_', ' ')}" for fate, count in result["groups"].items() if count)
    simulated = " (simulated)" if result["simulated"] else ""
    lines = [
        f"{_outcome(result)} after {result['steps']} steps and {duration(result['wall_s'])}{simulated}.",
        f"  groups       {groups or 'none'}",
        f"  updates      {result['updates']}",
        f"  role moves   {result['role_moves']}",
    ]
    if result.get("bubble_ratio") is not None:
        lines.append(f"  idle seats   {result['bubble_ratio']:.0%} (the bubble ratio)")
    lines += [*_rewards(result), *_learning(result), *_did_it_help(result), *_mishaps(result), *_outputs(result)]
    lines += _warnings(result["warnings"])
    return "\n".join(lines)


def _outcome(result: dict[str, Any]) -> str:
    if result["status"] == "finished" and not result["updates"]:
        return "Ended with the model unchanged"
    if result["status"] == "failed" and result.get("collapsed"):
        return "Collapsed"
    return result["status"].capitalize()


def _rewards(result: dict[str, Any]) -> list[str]:
    lines = []
    since = f", since step {result['scores_since_step']}" if result.get("scores_since_step") else ""
    if result.get("reward_first") is not None:
        lines.append(f"  reward       {result['reward_first']:.3f} -> {result['reward_last']:.3f}{since}")
    if result.get("eval_reward_last") is not None:
        first = "" if result["eval_reward_first"] is None else f"{result['eval_reward_first']:.3f} -> "
        partial = " (partial: many prompts were left out; see evals.jsonl)" if result.get("eval_partial") else ""
        last = with_error(result["eval_reward_last"], result.get("eval_reward_error"))
        lines.append(f"  held out     {first}{last}{since}{partial}")
    pass_at = result.get("eval_pass_at") or {}
    if len(pass_at) > 1:
        lines.append(f"               {', '.join(f'pass@{k} {share:.3f}' for k, share in pass_at.items())}")
    best = result.get("best_step")
    if best in result.get("kept_steps", ()):
        lines.append(f"  best step    {best}; get it with: trimtab export {result['run_folder']} --step best --out DIR")
    if "held_out_reward" in result:
        missed = ", short of the target" if result["reached_target"] is False else ""
        first = f"{result['held_out'][0]['reward']:.3f} -> " if "held_out" in result else ""
        lines.append(f"  held out     {first}{result['held_out_reward']:.3f}{missed}")
    return lines


def _learning(result: dict[str, Any]) -> list[str]:
    lines = []
    if result.get("reward_gain_sum") is not None:
        total, error, measured = (result[f"reward_gain_{name}"] for name in ("sum", "sum_error", "steps"))
        summed = summed_gain(total, error, measured, result["steps"], result.get("reward_gain_bridged"))
        lines.append(f"  gain         {summed}")
    if result.get("kl_from_start") is not None:
        lines.append(f"  moved        a KL of {result['kl_from_start']:.2g} nats a token from the starting model")
    if state := result.get("ended_by") or result.get("alarm") or result.get("plateau"):
        lines.append(f"  watchdog     {state}{', which ended the run' if result.get('ended_by') else ''}")
    return lines


def _did_it_help(result: dict[str, Any]) -> list[str]:
    """It reads all of the run's records, so a run that was stopped or has failed doesn't wait for it."""
    if result["status"] != "finished":
        return []
    from trimtab.report.did_it_help import answer_for

    try:
        sentences = answer_for(Path(result["run_folder"]))
    except InputError:  # the run itself has succeeded, even if its folder can't be read any more
        return []
    label = "  did it help? "
    lines = [line for sentence in sentences for line in textwrap.wrap(sentence, WIDEST - len(label))]
    return [f"{'' if index else label:{len(label)}}{line}" for index, line in enumerate(lines)]


def _mishaps(result: dict[str, Any]) -> list[str]:
    lines = []
    if result.get("rollbacks"):
        lines.append(f"  rollbacks    {result['rollbacks']}")
    if result.get("faults"):
        lines.append(f"  faults       {result['faults']}; see faults.jsonl")
    if result.get("prompts_failed"):
        lines.append(f"  given up     {result['prompts_failed']} prompts that kept failing")
    return lines


def _outputs(result: dict[str, Any]) -> list[str]:
    lines = []
    study = result.get("study")
    if study and study["score"] is not None:
        lines.append(
            f"  study        trial {study['trial']}: {study['score']:.2f} times the speed of the job's first run"
        )
    if result.get("checkpoint") and result["status"] != "finished":
        lines.append(f"  checkpoint   {result['checkpoint']}; continue with --resume")
    if result.get("prompts_too_long"):
        lines.append(f"  left out     {result['prompts_too_long']} prompts longer than data.max_prompt_tokens")
    if result.get("model"):
        step = "" if result.get("model_step") in (None, result["steps"]) else f" (step {result['model_step']})"
        lines.append(f"  model        {result['model']}{step}")
    if result.get("collapsed_model"):
        lines.append(f"  collapsed    {result['collapsed_model']}")
    return [*lines, f"  run folder   {result['run_folder']}"]


BOTTLENECKS = {
    "balanced": "none; sampling and training are in balance",
    "environment": "the environment; raise environment.max_episodes, so that more episodes can wait at once",
    "slow_calls": "the environment's slowest calls, which reach the staleness limit; raise staleness_ceiling",
    "rewards": "scoring; the trainers wait for the reward workers",
    "sampling": "sampling; the trainers wait for rollouts",
    "training": "training; the samplers have time to spare",
    "weight_sync": "weight sync, which takes over a third of a step",
    "stragglers": "stragglers; the trainers wait for long responses that have reached the staleness limit",
}
ASSUMED_WIDTHS = "\n  Latencies beyond the profile's own width are assumed, from another model's public measurements."
SHARED_SLOTS = 'Note: to run a row with no samplers, set lending.use = "always" in the policy, and no start.trainers.'
BASELINES = {
    "controller": "this policy",
    "informed": "is told the workload, and pays nothing for role moves",
    "best_swept": "the best fixed settings, with any learning rate and a staleness limit of up to 32",
    "best_static": "the best fixed settings in hindsight, within the job's ceiling and at its rate",
    "launch_plan": "the best fixed settings for the first phase",
    "even_split": "half the slots train, with the starting knobs",
    "sync": "all slots sample, then all train",
    "colocated": "as sync, but with partial rollouts",
    "lending": "the best fixed split, with idle trainers sampling",
}


def plan(result: dict[str, Any]) -> str:
    """The answer, then one table of what it was chosen among and what it depends on."""
    best = result["best"]
    slots = f" in slots of {best['gpus_per_slot']}" if best["gpus_per_slot"] > 1 else ""
    split = "train on {trainers} slots and sample on {samplers}" if best["samplers"] else "train and sample on all"
    lines = [
        f"On {best['gpus']} GPUs{slots}, {split.format_map(best)}, with a batch of {best['batch_groups']} groups, "
        f"a staleness limit of {best['max_staleness']} and a concurrency of {best['concurrency']}.",
        f"That is predicted to take {duration(3600 * best['hours'])}, which is "
        f"{result['yours']['hours'] / best['hours']:.2f} times as fast as yours.",
        f"\n  bottleneck   {BOTTLENECKS[best['bottleneck']]}",
        f"  steps        {best['steps']}, of {best['step_s']:.3g} s each",
        "  staleness    {staleness_mean:.1f} on average; a response may span {worst_lag:.1f} steps".format_map(best),
    ]
    if "episodes" in best:
        lines.append(f"  episodes     {best['episodes']} in flight")
    keys = "gpus", "gpus_per_slot", "trainers", "samplers", "batch_groups", "max_staleness", "concurrency"
    rows: Table = [
        ("", "GPUs", "width", "trainers", "samplers", "batch", "limit", "concurrency", "lag", "time", "GPU-hours")
    ]
    for name, each in _labelled_options(result):
        figures = (f"{each['staleness_mean']:.1f}", duration(3600 * each["hours"]), f"{each['gpu_hours']:.4g}")
        rows.append((name, *(str(each[key]) for key in keys), *figures))
    lines += ["", *_table(rows), *([ASSUMED_WIDTHS] if len(result["widths"]) > 1 else []), *_memory(result["memory"])]
    if "notes" in result:
        lines += [SHARED_SLOTS, *(f"Note: {note}." for note in result["notes"])]
    if "job" in result:
        lines.append(f"\nWrote {result['job']}, with these changes:")
        lines += [f"  {key}: {_or_unset(old)} to {_or_unset(new)}" for key, (old, new) in result["changes"].items()]
    return "\n".join(lines)


def _labelled_options(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    best = result["best"]
    named = [("best", best), ("yours", result["yours"])]
    for side, sign in (("fewer trainers", -1), ("more trainers", 1)):
        others = [each for each in result["runners_up"] if sign * (each["trainers"] - best["trainers"]) > 0]
        named += [(side, each) for each in others[:1]]
    named += [(name, result[name]) for name in ("lending", "colocated", "sync") if result[name]]
    widths = [each for each in result["widths"] if each["gpus_per_slot"] != best["gpus_per_slot"]]
    named += [(f"slots of {each['gpus_per_slot']}", each) for each in widths]
    smaller = [each for each in result["sizes"] if each["gpus"] < best["gpus"] and each != result["cheapest"]]
    named += [(f"on {each['gpus']} GPUs", each) for each in smaller[:2]]
    named.append(("cheapest", result["cheapest"]))
    named += [(f"if {each['if']}", each) for each in result["what_if"]]
    noises = result.get("noise_range", [])[::2]  # the middle one is assumed in the other rows
    return named + [(f"if the noise scale is {each['noise_scale_groups']}", each) for each in noises]


def _or_unset(value: object) -> str:
    return "unset" if value is None else str(value)


def comparison(result: dict[str, Any]) -> str:
    hours = result["hours"]
    rows: Table = [("", "time", "speed", "split", "batch", "limit", "concurrency", "rate")]
    for name, own in hours.items():
        knobs = list(result["settings"].get(name, {}).values())[:4] or [""] * 4
        factor = result["rate_factors"].get(name, 1)
        rate = "" if factor == 1 else f"x{factor:.2g}"
        rows.append((name, duration(3600 * own), f"{hours['best_static'] / own:.3f}", *map(str, knobs), rate))
    notes = ["", *(BASELINES[name] for name in hours)]
    lines = [f"{line}   {note}".rstrip() for line, note in zip(_table(rows), notes, strict=True)]
    scoring = (
        "Times are until a policy that really learns reaches its held-out target. They vary widely between seeds."
        if result["real_learner"]
        else "The simulator scores learning with the planner's own formula, so these speeds don't test that formula."
    )
    seed = f"Simulated, on seed {result['seed']}."
    heading = f"{seed} Speed is relative to best_static, and split is the number of trainers.\n{scoring}\n"
    lines.append(
        f"\n  The controller made {result['role_moves']} role moves, and used {result['gpu_hours']:.4g} GPU-hours."
    )
    if wider := result["wider"]:
        lines.append(
            f"  With gpus_per_slot = {wider['gpus_per_slot']}, it takes {duration(3600 * wider['hours'])}: "
            f"{hours['controller'] / wider['hours']:.2f} times its speed here.{ASSUMED_WIDTHS}"
        )
    return "\n".join([heading, *lines])


def calibration(result: dict[str, Any]) -> str:
    lines = [f"Decode latency in ms, for n running sequences: {latency_formula(result['decode'])}"]
    if "median_error" in result:
        lines.append(f"Its median error on the {len(result['fitted_ms'])} rows is {result['median_error']:.1%}.")
    return "\n".join([*lines, *(f"Note: {note}." for note in result["notes"]), f"Wrote {result['out']}"])


def bench(result: dict[str, Any]) -> str:
    lines = [f"Measured on {result['device'].upper()}:"]
    for check in result["checks"]:
        lines.append(f"  {'ok    ' if check['passed'] else 'FAILED'}  {check['what']:42}{check['detail']}".rstrip())
    costs = "A slot trains {train_tokens_per_s:.0f} tokens/s. Weight load: {load_s:.2g} s. Role move: {move_s:.2g} s."
    fitted = calibration({"decode": result["profile"]["decode"], "notes": result["notes"], "out": result["out"]})
    return "\n".join([*lines, costs.format_map(result["profile"]), fitted])


def tuning(result: dict[str, Any]) -> str:
    lines = []
    if result["study"]:
        lines.append(f"The study has {result['trials']} finished trials, in {result['study']}")
    lines.append(result["finding"])
    if result["changes"]:
        lines.append("\nWhat changed:")
    for key, (before, after) in result["changes"].items():
        was = "" if before is None else f"{before:g} -> "
        lines.append(f"  {key:36}{was}{after:g}")
    if result["importances"]:
        lines.append("\nWhat mattered most:")
    lines += [f"  {key:36}{share:4.0%}" for key, share in list(result["importances"].items())[:SHOWN_KEYS]]
    lines.append("")
    if result["plots"]:
        lines.append(f"The plots are in {result['plots']}")
    lines.append(f"Wrote the policy. Use it with: trimtab run JOB.toml --policy {result['policy']}")
    return "\n".join(lines)


def _table(rows: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join([name.ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(cells, widths[1:], strict=True))])
        for name, *cells in rows
    ]
