"""What a block asks of the layer that mixes its tokens, whatever kind of attention that is."""

from typing import NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float

from jaxmuon.models.layers.cache import LayerCache
from jaxmuon.models.layers.factory import Hidden
from jaxmuon.models.ops.attention.causal import Documents
from jaxmuon.models.ops.attention.key_selection import TopKIndices


class MixerOutput(NamedTuple):
    """The result of any attention layer: its output, its own indexer's loss, and the keys read, unless all were."""

    output: Hidden
    indexer_loss: Float[Array, ""] | None
    selected: TopKIndices | None


@runtime_checkable
class Mixer(Protocol):
    """A family chooses one for each layer. It puts what it keeps of earlier tokens in the `cache`, under any names."""

    def __call__(
        self,
        x: Hidden,
        documents: Documents | None = None,
        selected: TopKIndices | None = None,
        cache: LayerCache | None = None,
    ) -> MixerOutput: ...
