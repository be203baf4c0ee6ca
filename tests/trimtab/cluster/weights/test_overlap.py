import threading

from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from tests.models import random_llama
from trainer.buckets import fingerprint, layouts_of, pack, part_sizes
from trimtab.cluster.weights.object_store import Manifest
from trimtab.cluster.worker import sampler_role
from trimtab.cluster.worker.cpu_slots import Pacer
from trimtab.cluster.worker.idle_cores import IdleCores


def test_a_rollout_goes_on_under_the_old_weights_until_the_new_ones_have_all_arrived(tiny_model, monkeypatch):
    weights = {name: weight.detach() for name, weight in random_llama(seed=1).named_parameters()}
    (layout,) = layouts_of(weights.items())
    pack(layout, weights, 1, part := weights["model.norm.weight"].new_empty(sum(part_sizes(layout, 1))))
    manifest = Manifest([layout], part.dtype, [], {name: fingerprint(each) for name, each in weights.items()}, {})
    rollout = Rollout(0, 0, [3, 4], 200)

    class Slow:
        collective = False

        def receive(self, manifest, channel):
            while len(rollout.tokens) < 3:
                threading.Event().wait(0.001)
            yield layout, [part]

    engine = TorchEngine(EngineConfig(tiny_model, "cpu", "float32", 1.0, frozenset(), 256, 4))
    host = sampler_role.SamplerRole(engine, None, None, Pacer(None), IdleCores(1))
    monkeypatch.setattr(sampler_role.ray, "get", lambda stored: stored)  # Ray can't start in the tests' own process
    host.generate([rollout])
    host.load_weights(manifest, 1, Slow())
    before = len(rollout.tokens)
    host.step()
    assert before >= 3
    assert list(rollout.versions) == [0] * before + [1] * (before < 200)
