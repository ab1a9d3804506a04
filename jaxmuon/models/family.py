"""What a model tells the trainer, and the registry of families."""

import collections
import contextlib
import dataclasses
import posixpath
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree, Shaped
from pydantic import Field, ValidationError, field_validator

from jaxmuon.models.axes import UNSHARDED, MeshAxes
from jaxmuon.models.batch import Batch
from jaxmuon.models.limits import Layers, Vocabulary
from jaxmuon.models.settings import LossConfig, Settings
from jaxmuon.models.tensors import Tensors

__all__ = [
    "SOURCE_FIELDS",
    "ModelConfig",
    "PipelineLayer",
    "abstract_model",
    "family_of",
    "is_from_model_code",
    "model_code",
]

Family = TypeVar("Family", bound="type[ModelConfig]")

SOURCE_FIELDS = frozenset({"pretrained", "revision"})
"""They say where the weights come from and not what the model is, so no `config.json` has them."""

_DEFAULT_MODEL_TYPE = "glm_moe_dsa"
_MODEL_CODE_NOTE = "The model's own code raised this."
_families: dict[str, Any] = {}


def _call(module: Any, x: PyTree, batch: PyTree) -> PyTree:
    return module(x)


@dataclasses.dataclass(frozen=True)
class PipelineLayer:
    """One link in the chain from a batch's tokens to its loss. Stages are cut between links.

    Attributes:
        module: A part of the model. One that serves in several layers is tied, and its gradient counts once.
        apply: Maps the module, the output of the layer before, and the `Batch` to this layer's output. The first layer
            gets the tokens, and the last returns the loss. Like layers should share the one function, so that they
            are compiled once. By default it is `module(x)`.
        cost: Multiply-adds for a token, which balance the stages and count towards MFU. By default, the number of
            parameters that a token uses. An embedding costs 0.
        with_previous: Whether it must be on the same stage as the layer before.
        depth: The power of `optimizer.layer_decay` for its weights. By default, the number of layers after it.
        frozen: Whether the weights that it is the first to use stay as they are, whatever the optimizer's settings.

    Example:
        >>> import optax
        >>> from flax import nnx
        >>> from jaxmuon.models import PipelineLayer
        >>> def tied_loss(embed, x, batch):
        ...     losses = optax.softmax_cross_entropy_with_integer_labels(embed.attend(x), batch.targets)
        ...     return (batch.weights * losses).mean()
        >>> embed = nnx.Embed(256, 8, rngs=nnx.Rngs(0))
        >>> layers = {"embed": PipelineLayer(embed, cost=0), "head": PipelineLayer(embed, tied_loss)}
    """

    module: nnx.Module
    apply: Callable[[Any, Any, Any], Any] = _call
    cost: float | None = None
    with_previous: bool = False
    depth: int | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.module, nnx.Module):
            raise ValueError(
                f"PipelineLayer takes an nnx.Module, not a {type(self.module).__name__}. Put a lone weight in a module "
                "of its own, such as nnx.Dict(table=nnx.Param(...))."
            )


class ModelConfig(Settings):
    """A family of models is a subclass of this. Its fields are the settings under `model`, checked by pydantic.

    It must give `model_type` a default, and define `build` and `pipeline_layers`. The other methods have defaults that
    suit a model with one loss and no tensor parallelism. Their `loss` is the config's section of that name.

    Example:
        >>> import optax
        >>> from flax import nnx
        >>> from jaxmuon.models import ModelConfig, PipelineLayer
        >>> def score(table, tokens, batch):
        ...     losses = optax.softmax_cross_entropy_with_integer_labels(table(tokens), batch.targets)
        ...     return (batch.weights * losses).mean()
        >>> class Bigram(ModelConfig):
        ...     model_type: str = "bigram"
        ...     def build(self, rngs, axes):
        ...         return nnx.Dict(table=nnx.Embed(self.vocab_size, self.vocab_size, rngs=rngs))
        ...     def pipeline_layers(self, model, loss):
        ...         return {"table": PipelineLayer(model.table, score)}
        >>> Bigram(vocab_size=256, num_hidden_layers=1).build(nnx.Rngs(0), axes=None).table.embedding.shape
        (256, 256)
    """

    other_model_types: ClassVar[tuple[str, ...]] = ()
    """Further names under which `config.json` files give this architecture."""
    keeps_documents_apart: ClassVar[bool] = False
    """Whether its attention and positions follow `batch.documents`. Only then may several chats share a row."""
    learns_preferences: ClassVar[bool] = False
    """Whether its loss is DPO's when it is given a `PreferenceLoss`."""

    model_type: str
    pretrained: Annotated[str, Field(min_length=1)] | None = None
    revision: Annotated[str, Field(min_length=1)] | None = None
    vocab_size: Vocabulary
    num_hidden_layers: Layers

    @field_validator("*", mode="wrap")
    @classmethod
    def _take_lists_for_tuples(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """YAML and JSON have no tuples."""
        try:
            return validate(value)
        except ValidationError as error:
            if isinstance(value, list) and any(details["type"] == "tuple_type" for details in error.errors()):
                return validate(tuple(value))
            raise

    def build(self, rngs: nnx.Rngs, axes: MeshAxes) -> nnx.Module:
        """The model, with its initial weights in float32. `axes` names the mesh axes for `declare` and collectives."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self, rngs, axes).")

    def pipeline_layers(self, model: Any, loss: LossConfig) -> dict[str, PipelineLayer]:
        """The layers in order. The first to use a module has that module's path in the model, such as `blocks/0`."""
        raise NotImplementedError(f"{type(self).__name__} must define pipeline_layers(self, model, loss).")

    def pipeline_batch(self, batch: Batch, loss: LossConfig) -> PyTree:
        """What the layers get as their batch. It sees the whole batch, before that is cut along the first axis."""
        return batch

    def for_training(self, seq_len: int, loss: LossConfig) -> Self:
        """The config that the trainer builds. Raises `ValueError` if the model cannot be trained so."""
        if loss.z_weight:
            raise ValueError(
                f"loss.z_weight is set, but {self.model_type} has a loss of its own. Set it to 0, or if that loss "
                "reads it, give the family a for_training that returns self."
            )
        return self

    def as_trained(self, seq_len: int, loss: LossConfig) -> Self:
        """The config that describes the weights once they have been trained so, for an export."""
        return self

    def max_positions(self) -> int | None:
        """The longest sequence that the model is made for, if it says."""
        return getattr(self, "max_position_embeddings", None)

    def notes(self, loss: LossConfig) -> list[str]:
        """Lines that the trainer prints at the start, about settings that work but may not be what the user wants."""
        return []

    def metrics(self, stats: Mapping[str, Any], microbatches: int) -> dict[str, Shaped[Array, ""]]:
        """What is logged of the `stats` that layers sowed, which come by path, each summed over all `microbatches`.

        By default, each scalar's mean over microbatches, summed over layers. One named `lm_loss` is the held-out loss.
        """
        by_name = collections.defaultdict(list)
        for path, total in stats.items():
            if isinstance(total, jax.Array) and total.ndim == 0:
                by_name[posixpath.basename(path)].append(total)
        return {name: jnp.stack(totals).sum() / microbatches for name, totals in by_name.items()}

    def after_step(
        self, state: dict[str, Array], stats: Mapping[str, Any], microbatches: int, loss: LossConfig
    ) -> dict[str, Array]:
        """The next values of the variables that are not parameters, by path. Layers may only read those.

        The `stats` are sums over all `microbatches`. Divide a mean by that count, or it would depend on the layout.
        """
        return state

    def block_count(self, loss: LossConfig) -> int:
        """The transformer layers that a token passes in training."""
        return self.num_hidden_layers

    def most_chunks(self, loss: LossConfig) -> int:
        """The most parts into which it makes sense to cut the `pipeline_layers`."""
        return self.block_count(loss)

    def attention_flops(self, seq_len: int, loss: LossConfig) -> float:
        """A token's FLOPs in the forward and backward passes beyond the layers' costs, for MFU."""
        return 0

    def sharded_sizes(self) -> dict[str, dict[str, int]]:
        """For `mesh.tensor` and `mesh.expert`, the settings that must divide among those devices."""
        return {"tensor": {}, "expert": {}}

    def sent_for_context(self, devices: int, tensor: int) -> float | None:
        """For a token of its stripe, the numbers that one of so many `devices` sends in a block's forward pass.

        None means that the family cannot share a sequence. One that can computes only `axes.own_stripe` of each row.
        """
        return None

    @classmethod
    def small_sizes(cls, unit: int, tensor: int, expert: int) -> dict[str, Any]:
        """For `jaxmuon check`: settings whose widths are small multiples of `unit`, and divide among those devices."""
        return {"vocab_size": 2 * unit * tensor}

    @classmethod
    def from_transformers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Restates a `config.json` under this class's fields, without the keys that cannot change a logit."""
        return settings

    def to_transformers(self) -> dict[str, Any]:
        """The contents of `config.json`. Its keys that are no fields must, if a file has them, have these values."""
        return self.model_dump(mode="json", exclude={*SOURCE_FIELDS})

    def tensor_name(self, path: str) -> str:
        """A variable's name in safetensors files. With `{}` in it, each expert of a stack is a tensor of its own."""
        return path.replace("/", ".")

    def tensor_views(self, stored: Tensors) -> Tensors:
        """A folder's tensors under the names that `tensor_name` gives, if it may store them otherwise."""
        return stored

    def for_tensors(self, has_tensor: Callable[[str], bool]) -> Self:
        """The config without any optional part that a folder lacks."""
        return self

    def required_tensors(self) -> list[str]:
        """A few that are looked for before the model is traced, which takes a minute if it has thousands of layers."""
        return []

    def copied_tensors(self) -> dict[str, str]:
        """Tensors that a folder may have as copies of a tied weight, and that weight's tensor."""
        return {}

    def is_unused_tensor(self, name: str, has_tensor: Callable[[str], bool]) -> bool:
        """Whether a tensor for which the model has no place may be left out."""
        return False


def register(family: Family) -> Family:
    """Lets `model.model_type` name a subclass of `ModelConfig`, in this process. Returns it, so it can decorate one.

    A family of your own may be registered again, as when a notebook's cell is rerun.

    Example:
        >>> from jaxmuon.models import ModelConfig, register
        >>> @register
        ... class Bigram(ModelConfig):
        ...     model_type: str = "bigram"
    """
    if not (isinstance(family, type) and issubclass(family, ModelConfig)):
        raise ValueError(f"register takes a subclass of jaxmuon.models.ModelConfig, but was given {family!r}.")
    name = family.model_fields["model_type"].default
    if not isinstance(name, str):
        raise ValueError(f'{family.__name__} needs a name. Give it a field such as `model_type: str = "mine"`.')
    if "dtype" in family.model_fields:
        raise ValueError(f"Rename the field dtype of {family.__name__}: in config.json, that is the weights' type.")
    if name in _families and _families[name].__module__.startswith("jaxmuon."):
        raise ValueError(f"model_type {name!r} is one of jaxmuon's own. Give {family.__name__} another.")
    _families[name] = family
    return family


def family_of(settings: Mapping[str, Any]) -> type[ModelConfig]:
    """The family that the settings of a model name."""
    name = settings.get("model_type", _DEFAULT_MODEL_TYPE)
    for own_name, family in _families.items():
        if name == own_name:
            return family
    for family in _families.values():
        if name in family.other_model_types:
            return family
    raise ValueError(
        f"model_type is {reprlib.repr(name)}, but only {', '.join(sorted(_families))} are implemented. A model of your "
        "own must be given to jaxmuon.models.register, in the script that uses it."
    )


def abstract_model(config: ModelConfig, axes: MeshAxes = UNSHARDED) -> Any:
    """The model with shapes in place of values."""
    with model_code():
        return nnx.eval_shape(lambda: config.build(nnx.Rngs(0), axes))


@contextlib.contextmanager
def model_code() -> Iterator[None]:
    """Marks the errors of a family's code, so that no caller takes one for a mistake in a config."""
    try:
        yield
    except Exception as error:
        error.add_note(_MODEL_CODE_NOTE)
        raise


def is_from_model_code(error: BaseException) -> bool:
    return _MODEL_CODE_NOTE in getattr(error, "__notes__", ())
