"""Logs and scrapes in other frameworks' formats, with figures that the tests choose."""

import json
import pprint

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from trimtab.advise import commands
from trimtab.advise.advice import Hints

RAY = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "
STALENESS = "training/off_policy/trajectory_staleness_worst/mean"
KV_CAPACITY_TOKENS = 16_000


def advise(source, seconds=None, **hints):
    names = [str(each) for each in (source if isinstance(source, list) else [source])]
    return commands.advise(names, Hints(**hints), False, seconds, 0.001, print)


def by_code(result):
    return {advice["code"]: advice for advice in result["advice"]}


def timed(result):
    """The phases that took some time."""
    return {phase: seconds for phase, seconds in result["seconds"].items() if seconds}


def verl_fields(extra=(), prefix="timing_s/", **timers):
    timed = {prefix + name: seconds for name, seconds in timers.items()}
    lengths = {"response_length/mean": 500.0, "response_length/max": 1000.0}
    return {"actor/pg_loss": -0.02, **timed, "training/global_step": 7, **dict(extra), **lengths, "actor/lr": 1e-06}


def verl_line(number, fields):
    return RAY + " - ".join([f"step:{number}", *(f"{key}:{value}" for key, value in fields.items())]) + "\n"


def verl_log(fields, steps=6):
    return "".join(verl_line(number, fields) for number in range(1, steps + 1))


def prime_log(wait, train, sync, blocked=0.0, dropped=0.0, lag=1.5, steps=6):
    rows = []
    for step in range(steps):
        trainer = {"wait_for_batch": wait, "load_data": 1, "forward_backward": train - 1, "broadcast_weights": sync}
        trainer |= {"step": wait + train + sync, "save_ckpt": 0}
        orchestrator = {"time/step": 1000, "time/save_ckpt": 500, "time/wait_for_policy": 1000 * blocked}
        rows += [
            {"step": step, "time": 1.7e9, "perf/mfu": 30.0},
            {"step": step, "time": 1.7e9} | {f"time/{name}": value for name, value in trainer.items()},
            {"step": step, "time": 1.7e9, "off_policy/mean": lag, "off_policy/dropped": dropped} | orchestrator,
        ]
    return "".join(json.dumps(row) + "\n" for row in rows)


def slime_log(rollout=None, steps=6, **timers):
    trainer = {f"perf/{name}_time": seconds for name, seconds in timers.items()}
    lines = ["(RolloutManager pid=7) [10:00:00] rollout_metrics.py:268 - perf {}: "] if rollout else []
    lines.append("(MegatronTrainRayActor pid=8) [10:00:00] train_metric_utils.py:401 - perf {}: ")
    pairs = list(zip(lines, [rollout, trainer][-len(lines) :], strict=True))
    return "".join(f"{lead.format(step)}{row}\n" for step in range(steps) for lead, row in pairs)


def areal_log(steps=6, **timers):
    rows = [f"│ ppo_actor/entropy/avg │ 5.0000e-01 │ timeperf/{name:<24} │ {s:.4e} │\n" for name, s in timers.items()]
    table = "Stats (1/1):\n╒═══╤═══╕\n" + "├───┼───┤\n".join(rows) + "╘═══╧═══╛\n"
    return "".join(f"INFO: Epoch 1/1 Step {n}/9 Train step {n}/9 done.\n{table}" for n in range(1, steps + 1))


def trl_log(row, steps=6):
    printed = {key: f"{value:.4g}" for key, value in ({"loss": -0.02} | row | {"epoch": 0.1}).items()}
    return f" 10%|#  | 1/10 [00:20<03:00, 20.00s/it]\r{printed}\n" * steps


def openrlhf_log(steps=6, **timers):
    row = {"policy_loss": -0.02, "rollout/reward_mean": -0.5} | {f"timing/{name}": s for name, s in timers.items()}
    return "".join(f"(PPOTrainer pid=3) INFO ppo_trainer.py:547] Global step {n}: {row}\n" for n in range(1, steps + 1))


def skyrl_log(steps=6, **timers):
    row = {"reward/avg_raw_reward": 0.5} | {f"timing/{name}": seconds for name, seconds in timers.items()}
    printed = pprint.pformat({key: f"{value:.4f}" for key, value in row.items()}).splitlines()
    lines = (line for n in range(1, steps + 1) for line in (f"| INFO | tracking:log:137 - Step {n}: ", *printed))
    return "".join(f"(skyrl_entrypoint pid=4242) {line}\n" for line in lines)


def true_latency_s(sequences, kv_tokens):
    return 0.008 + 1e-4 * sequences + 5e-7 * kv_tokens


class Exporter:
    """Exports an engine's metrics as vLLM does, through prometheus_client."""

    def __init__(self, generations=("new",)):
        self.registry = CollectorRegistry()
        names = {
            "old": ("gpu_cache_usage_perc", "time_per_output_token_seconds"),
            "new": ("kv_cache_usage_perc", "inter_token_latency_seconds"),
        }
        self.usage = [self._metric(Gauge, names[each][0]) for each in generations]
        self.gaps = [self._metric(Histogram, names[each][1]) for each in generations]
        self.running = self._metric(Gauge, "num_requests_running")
        self.waiting = self._metric(Gauge, "num_requests_waiting")
        self.preemptions = self._metric(Counter, "num_preemptions")
        info = Gauge("vllm:cache_config_info", "", ["block_size", "engine", "num_gpu_blocks"], registry=self.registry)
        info.labels(16, 0, KV_CAPACITY_TOKENS // 16).set(1)

    def _metric(self, kind, name):
        return kind(f"vllm:{name}", "", ["engine", "model_name"], registry=self.registry).labels(0, 'a "b" {c}')

    def scrape_after(self, running, context_tokens=100, waiting=0):
        self.running.set(running)
        self.waiting.set(waiting)
        for usage, gaps in zip(self.usage, self.gaps, strict=True):
            usage.set(running * context_tokens / KV_CAPACITY_TOKENS)
            for _ in range(running):
                gaps.observe(true_latency_s(running, running * context_tokens))
        return generate_latest(self.registry).decode()

    def sweep(self):
        loads = [(2, 50), (8, 400), (16, 60), (32, 200), (64, 30)]
        return [self.scrape_after(*load) for load in loads for _ in range(3)]
