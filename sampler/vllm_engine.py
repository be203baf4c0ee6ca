"""The vLLM engine, for production.

vLLM runs inside this process, which calls its `step` directly. So weights reach it without being serialised, each
token's version is exact, and there is no engine process that could outlive its parent. Only tensor-parallel workers are
separate processes, and they exit when their pipe to this one closes.

Tokens are read straight from vLLM's core. Its output processor makes several objects for each, on this one thread.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor

from sampler import vllm_names, vllm_workers
from sampler.engine import Engine, EngineConfig
from sampler.internals import has_pass_in_flight, step_core
from sampler.rollout import Rollout
from sampler.vllm_workers import Sum


class VllmEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # else vLLM looks for a route to a public address
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would copy Ray's threads
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # else every engine takes the same cores
        import cloudpickle
        from transformers import PretrainedConfig
        from vllm import EngineArgs, LLMEngine

        cloudpickle.register_pickle_by_value(vllm_workers)
        self._model_type = PretrainedConfig.get_config_dict(config.model)[0].get("model_type", "")
        arguments = _engine_arguments(config) | {"language_model_only": self._model_type in vllm_names.WITH_VISION}
        try:
            self._llm = LLMEngine.from_engine_args(EngineArgs(**arguments))
        except ValueError as error:
            raise ValueError(str(error).replace("max_num_seqs", "rollout.max_concurrency")) from error
        self._runs_ahead = bool(self._llm.vllm_config.scheduler_config.async_scheduling)
        self._launched_under = 0
        self._check = LoadCheck()
        self._requests: dict[str, Rollout] = {}
        self._finished: list[str] = []
        self._submitted = 0
        cache = self._llm.vllm_config.cache_config
        self.kv_capacity_tokens = cache.kv_cache_size_tokens or cache.num_gpu_blocks * cache.block_size

    def read_back_weights(self) -> Iterator[tuple[str, Tensor]]:
        read = vllm_workers.whole_weights if self.config.devices == 1 else vllm_workers.replicated_weights
        return ((vllm_names.from_vllm(name), each) for name, each in chain.from_iterable(self._llm.apply_model(read)))

    def reseed(self, seed: int) -> None:
        self._llm.collective_rpc(vllm_workers.reseed, args=(seed,))

    def _running(self) -> list[Rollout]:
        return list(self._requests.values())

    def _advance(self, version: int) -> tuple[list[Rollout], int]:
        while self._waiting and len(self._requests) < self.concurrency:
            self._add_request(self._waiting.popleft())
        if self._runs_ahead:  # a step launches one forward pass, and returns the tokens of the one before
            version, self._launched_under = self._launched_under, version
        advanced = []
        prefill_tokens = 0
        for output in step_core(self._llm):
            rollout = self._requests.get(output.request_id)
            if rollout is None:  # it was aborted while its pass was in flight
                continue
            advanced.append(rollout)
            if stats := output.prefill_stats:
                prefill_tokens += rollout.context_tokens - stats.num_cached_tokens
            for position, token in enumerate(output.new_token_ids):
                rollout.append(token, output.new_logprobs.logprobs.item(position, 0), version)
            if output.finish_reason is not None:
                if not self._is_finished(rollout):
                    raise RuntimeError(f"vLLM ended a rollout early, with reason {output.finish_reason}")
                self._finished.append(output.request_id)
            elif (self.config.stop_strings or rollout.stop) and self._is_finished(rollout):  # vLLM has no tokenizer
                self._finished.append(output.request_id)
        return advanced, prefill_tokens

    def _add_request(self, rollout: Rollout) -> None:
        from vllm.sampling_params import SamplingParams

        self._submitted += 1
        sampling = SamplingParams(
            temperature=self._temperature(rollout),
            top_p=rollout.top_p,
            top_k=rollout.top_k or 0,
            max_tokens=rollout.max_tokens - len(rollout.tokens),
            stop_token_ids=sorted(self.config.stop_tokens),
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
        )
        # The salt keeps a prefix cached under older weights from serving this request. Resetting the cache
        # instead is refused while any request is running.
        prompt = {"prompt_token_ids": rollout.context, "cache_salt": self._prefix_tag(rollout)}
        self._requests[self._llm.add_request(str(self._submitted), prompt, sampling)] = rollout

    def _retire(self) -> list[Rollout]:
        finished, self._finished = self._finished, []
        return self._remove(finished)

    def _evict(self) -> list[Rollout]:
        return self._remove(list(self._requests))

    def _remove(self, request_ids: list[str]) -> list[Rollout]:
        """Even a request that has ended is aborted, because the output processor wouldn't forget it otherwise."""
        self._llm.abort_request(request_ids, internal=True)
        return [self._requests.pop(request_id) for request_id in request_ids]

    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        sent: dict[str, Sum] = {}

        def owned() -> Iterator[tuple[str, Tensor]]:
            for name, weight in vllm_names.for_vllm(self._model_type, weights):
                weight = own_copy(weight, self.config.device)
                vllm_workers.add_to_sums(sent, name, weight)
                yield name, weight

        if self._runs_ahead:
            self._llm.collective_rpc("synchronize_device")
        if self.config.devices == 1:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": owned()})
        else:
            vllm_workers.load_across_processes(self._llm, owned(), self.config.devices)
        self._check.confirm(sent, self._llm.apply_model(vllm_workers.held_sums))
        if self.config.device == "cpu":
            self._llm.apply_model(vllm_workers.repack_head)
            self._llm.apply_model(vllm_workers.repack_experts)

    def _sleep(self) -> None:
        while self._runs_ahead and has_pass_in_flight(self._llm):
            step_core(self._llm)
        self._llm.sleep(level=2)

    def _wake(self) -> None:
        self._llm.wake_up()


def own_copy(weight: Tensor, device: str) -> Tensor:
    """vLLM may keep a tensor until the rest of its layer arrives, so it mustn't be part of the sender's bucket."""
    is_own = not weight.is_cpu and weight.untyped_storage().nbytes() == weight.nbytes
    return weight if is_own else weight.to(device, copy=True)


class LoadCheck:
    """Checks the matrices of each layer, and the head, against what the workers hold together.

    vLLM only warns of a weight that it didn't load. Sums that agree after the first load must agree after every one.
    Where vLLM reorders or replicates a matrix they differ, and then its sum must at least change with the sent one.
    """

    def __init__(self) -> None:
        self._exact: set[str] | None = None
        self._last: dict[str, tuple[int, int]] = {}

    def confirm(self, sent: Mapping[str, Sum], of_workers: list[dict[str, Sum]]) -> None:
        now = {}
        for name, (bits, elements) in sent.items():
            held_bits, held_elements = map(sum, zip(*(each.get(name, (0, 0)) for each in of_workers), strict=True))
            if held_elements >= elements:  # the CPU backend keeps some matrices out of sight
                now[name] = bits % 2**64, held_bits % 2**64
        exact = {name for name, (ours, theirs) in now.items() if ours == theirs}
        before = self._last
        stuck = {
            name for name in now.keys() & before if now[name][0] != before[name][0] and now[name][1] == before[name][1]
        }
        if missed := stuck | ((self._exact or set()) - exact):
            raise RuntimeError(
                f"after an update, {len(missed)} layers differ from the trainer's, such as {min(missed)}"
            )
        self._exact = exact if self._exact is None else self._exact
        self._last = now


def _engine_arguments(config: EngineConfig) -> dict[str, Any]:
    arguments = {
        "model": config.model,
        "dtype": config.dtype,
        "seed": config.seed,
        "max_model_len": config.max_context_tokens,
        "max_num_seqs": config.max_concurrency,
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        "enable_prefix_caching": True,
        "tensor_parallel_size": config.devices,
        "distributed_executor_backend": "uni" if config.devices == 1 else "mp",
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # the default brings in the model's own top-p and top-k
    }
    if config.device == "cpu":
        return arguments | {"enforce_eager": True, "kv_cache_memory_bytes": int(config.cpu_kv_cache_gb * 2**30)}
    return arguments | {
        "enable_sleep_mode": True,
        "gpu_memory_utilization": config.gpu_memory_share,
        "max_num_batched_tokens": max(16384, config.max_concurrency),  # as in `vllm.LLM`; LLMEngine's own is 2,048
    }
