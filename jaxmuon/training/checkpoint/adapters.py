"""A LoRA run's checkpoint holds adapters alone. This finds the base that it names, and joins the two."""

from typing import NamedTuple

import jax

from jaxmuon.io.paths import as_path, is_folder, real_name
from jaxmuon.models import ModelConfig
from jaxmuon.models.hf import Base, PretrainedWeights, as_digest
from jaxmuon.models.lora import low_rank_terms
from jaxmuon.models.tensors import LowRank
from jaxmuon.training.checkpoint.restore import CheckpointReader
from jaxmuon.training.cluster.sync import from_all_processes
from jaxmuon.training.config.files import stored_config
from jaxmuon.training.run_folder import RunFolder


class OpenBase(NamedTuple):
    """A base, as a checkpoint names it, and its files."""

    source: Base
    weights: PretrainedWeights

    @classmethod
    def of(cls, source: Base, model: ModelConfig) -> "OpenBase":
        weights = PretrainedWeights(source.name, model.model_copy(update={"revision": source.revision}))
        path = as_path(source.name)
        return cls(source._replace(name=real_name(path)) if is_folder(path) else source, weights)

    def checked(self, *, together: bool) -> "OpenBase":
        """With its hash, which must be any that it had. If all processes call it `together`, they share the reading."""
        if together:
            digest = as_digest(from_all_processes(self.weights.hash_part(jax.process_index(), jax.process_count())))
        else:
            digest = self.weights.digest()
        if self.source.digest not in (None, digest):
            raise ValueError(
                f"The run's adapters are of another base: the weights in {self.source.name} have the hash {digest}, "
                f"and not {self.source.digest}. Put back those that it was trained on."
            )
        return self._replace(source=self.source._replace(digest=digest))


def find_base(saved: CheckpointReader, folder: RunFolder) -> OpenBase:
    """Unchecked. It is where it was, or else in the run's folder, or where `model.pretrained` now leads."""
    model = stored_config(saved.manifest.config).model
    source = Base(**saved.manifest.base or {})
    for name in filter(None, (source.name, str(folder.base), model.pretrained)):
        if is_folder(as_path(name)):
            return OpenBase.of(Base(name, None, source.digest), model)
    if source.revision is None:
        raise ValueError(
            f"{saved.path} holds only adapters, and their base {source.name} is gone. Put it back, or link it as "
            f"{folder.base}."
        )
    return OpenBase.of(source, model)


def adapter_terms(saved: CheckpointReader, *, ema: bool = False) -> dict[str, LowRank]:
    config = stored_config(saved.manifest.config)
    return low_rank_terms(config.model, config.lora, dict(saved.weights(ema=ema)))


def merged_weights(saved: CheckpointReader, base: OpenBase, *, ema: bool = False) -> PretrainedWeights:
    return base.weights.plus(adapter_terms(saved, ema=ema), saved.path)


def starting_model(saved: CheckpointReader, folder: RunFolder) -> tuple[str, str | None] | None:
    """The name and the revision of the model that a run began as, unless it began at random."""
    parent = saved.manifest.inherited.checkpoint
    has_own_base = folder.base.is_dir() and not folder.base.is_symlink()
    if saved.manifest.base and (has_own_base or not parent):  # Its adapters began at zero.
        base = find_base(saved, folder).source
        return base.name, base.revision
    if parent:
        return parent, None
    model = stored_config(saved.manifest.config).model
    return (model.pretrained, model.revision) if model.pretrained else None
