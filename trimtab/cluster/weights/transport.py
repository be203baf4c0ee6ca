"""The interface behind which weights reach a sampler, whether through the object store or by broadcast."""

from typing import TYPE_CHECKING, ClassVar, Protocol

if TYPE_CHECKING:
    from trainer.buckets import Buckets
    from trimtab.cluster.weights.broadcast import Channel
    from trimtab.cluster.weights.object_store import Manifest


class Transport(Protocol):
    """Tells one sampler how to get one version of the weights. The driver sends it with the order to load them."""

    collective: ClassVar[bool]
    """Whether other processes wait for this sampler, so that it must take part even if it has the weights already."""

    def receive(self, manifest: "Manifest", channel: "Channel") -> "Buckets":
        """Yield the manifest's buckets as they arrive. `channel` is the sampler's end of any collective."""
