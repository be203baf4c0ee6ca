"""Lets verl's real `fit` run on CPU. Each of verl's processes loads this, through `VERL_USE_EXTERNAL_MODULES`.

Three things are stand-ins: the device, the inference server, and the transport that takes weights to a standalone one.
The trainers, the config, the buffer, the queue, the agent loop, the reward workers and the FSDP engine are verl's own.
"""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import ray
import torch
import wrapt
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

SCRATCH = Path(os.environ["VERL_ON_CPU_SCRATCH"])
NO_MEMORY = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
NO_EFFECT = ("empty_cache", "synchronize", "set_device", "reset_peak_memory_stats", "manual_seed", "manual_seed_all")


class Cpu(PlatformCUDA):
    """Ray gives out logical GPUs, and whoever gets one computes on the CPU."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(NO_MEMORY, lambda *_: 0),
        **dict.fromkeys(NO_EFFECT, lambda *_: None),
        is_available=lambda: False,
        current_device=lambda: "cpu",
        device_count=lambda: 1,
        mem_get_info=lambda *_: (1, 1),
        get_device_name=lambda *_: "CPU",
    )

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


def over_a_file(method, _, arguments, named):
    """torch's TCP store would listen on every interface."""
    store = f"file://{SCRATCH}/store-{os.environ['MASTER_PORT']}"
    return method(*arguments, **named | {"backend": "gloo", "init_method": store})


class Server:
    """Samples with `transformers`, in batches, from the weights that it was last given."""

    def __init__(self, path, max_tokens):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(path).eval()
        self.max_tokens, self.version, self.waiting, self.awake = max_tokens, 0, [], asyncio.Event()

    async def load(self, weights, version):
        self.model.load_state_dict(weights, strict=False)
        self.version = version
        self.awake.set()

    async def pause(self):
        self.awake.clear()

    async def go_on(self):
        self.awake.set()

    async def generate(self, prompt_ids, sampling_params, **_):
        answer = asyncio.get_running_loop().create_future()
        self.waiting.append((prompt_ids, sampling_params["temperature"], answer))
        await asyncio.sleep(0.05)
        await self.awake.wait()
        waiting, self.waiting = self.waiting, []
        for kind in {(len(prompt), temperature) for prompt, temperature, _ in waiting}:
            self.answer([each for each in waiting if (len(each[0]), each[1]) == kind], kind[1])
        return await answer

    @torch.no_grad()
    def answer(self, requests, temperature):
        from verl.workers.rollout.replica import TokenOutput

        rows, logprobs = torch.tensor([prompt for prompt, *_ in requests]), []
        for _ in range(self.max_tokens):
            scores = torch.log_softmax(self.model(rows).logits[:, -1] / (temperature or 1e-4), -1)
            tokens = scores.exp().multinomial(1)
            rows = torch.cat([rows, tokens], 1)
            logprobs.append(scores.gather(1, tokens))
        for (prompt, _, answer), row, own in zip(requests, rows.tolist(), torch.cat(logprobs, 1).tolist(), strict=True):
            tokens, end = row[len(prompt) :], self.model.config.eos_token_id
            count = tokens.index(end) + 1 if end in tokens else len(tokens)
            fields = {"global_steps": self.version}
            answer.set_result(TokenOutput(token_ids=tokens[:count], log_probs=own[:count], extra_fields=fields))


class Adapter:
    """A worker's way to its server."""

    def __init__(self, replica_rank=None, **_):
        self.name = f"server-{int(os.environ['RANK']) if replica_rank is None else replica_rank}"

    async def resume(self, tags):
        pass

    async def update_weights(self, weights, global_steps, **_):
        weights = {name: each.float() for name, each in weights}
        await ray.get_actor(self.name).load.remote(weights, global_steps)


def add_server(module):
    class Replica(module.RolloutReplica):
        async def launch_servers(self):
            self._server_address = f"server-{self.replica_rank}"
            actor = ray.remote(Server).options(name=self._server_address, num_cpus=0, max_concurrency=10_000)
            self._server_handle = actor.remote(self.model_config.path, self.config.response_length)

        async def sleep(self):
            await self._server_handle.pause.remote()

        async def abort_all_requests(self, reject_request=False):
            pass

        async def resume_generation(self):
            await self._server_handle.go_on.remote()

        release_kv_cache = resume_kv_cache = abort_all_requests

    module.RolloutReplicaRegistry.register("cpu", lambda: Replica)


def add_transport(module):
    @module.CheckpointEngineRegistry.register("files")
    class ThroughFiles:
        def __init__(self, is_master=False, **_):
            self.is_master = is_master

        def prepare(self):
            pass

        init_process_group = finalize = prepare

        @staticmethod
        def build_topology(*_):
            return {}, {}

        async def send_weights(self, weights, global_steps):
            weights = dict(weights)
            if self.is_master:
                torch.save(weights, SCRATCH / "draft")
                (SCRATCH / "draft").replace(SCRATCH / f"weights-{global_steps}")

        def receive_weights(self, global_steps):
            while not (path := SCRATCH / f"weights-{global_steps}").exists():
                time.sleep(0.02)
            return torch.load(path).items()


def add_adapter(module):
    module._ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.Adapter"


def without_syncing(method, _, arguments, named):
    """FSDP1 syncs its ranks' first weights only on a GPU, so here each rank reads them itself."""
    return method(*arguments, **named | {"sync_module_states": False, "param_init_fn": None})


def adapt_fsdp1(module):
    wrapt.wrap_function_wrapper(module, "FSDP.__init__", without_syncing)
    module.load_fsdp_model_to_gpu = lambda _: None
    module.get_init_weight_context_manager = lambda **_: contextlib.nullcontext


set_platform(Cpu())
wrapt.register_post_import_hook(adapt_fsdp1, "verl.workers.engine.fsdp.transformer_impl")
wrapt.wrap_function_wrapper(torch.distributed, "init_process_group", over_a_file)
wrapt.register_post_import_hook(add_server, "verl.workers.rollout.replica")
wrapt.register_post_import_hook(add_adapter, "verl.workers.rollout.base")
wrapt.register_post_import_hook(add_transport, "verl.checkpoint_engine.base")
