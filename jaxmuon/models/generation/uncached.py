"""The next token's logits from any causal model that maps tokens to logits. It reads the whole sequence each time."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxmuon.models.batch import Tokens
from jaxmuon.models.family import model_code
from jaxmuon.models.generation.cached import Sequences, bucket
from jaxmuon.models.generation.sampling import NextLogits

_NEEDS = "generate needs an nnx.Module whose __call__ maps tokens [batch, seq] to logits [batch, seq, vocab]"


class UncachedModel:
    """Pads to a power of two, but not past the `longest` sequence, as the model may have no further positions.

    The `padding` with which each row begins is moved to its end, where a causal model does not see it.
    """

    def __init__(self, model: Any, longest: int, padding: Int[np.ndarray, " batch"]) -> None:
        self._padding = padding
        if not (isinstance(model, nnx.Module) and _takes_one_argument(model)):
            raise ValueError(f"{_NEEDS}, but a {type(model).__name__} is none. Give your model such a method.")
        self._model = nnx.clone(model)
        self._longest = longest
        self._model.eval()
        with model_code():
            output = nnx.eval_shape(lambda model: model(jnp.zeros((1, longest), jnp.int32)), self._model)
        shape = getattr(output, "shape", ())
        if len(shape) != 3 or shape[:2] != (1, longest):
            raise ValueError(f"{_NEEDS}, but for [1, {longest}] tokens, {type(model).__name__} gives {output}.")
        self.vocab_size: int = shape[-1]

    def __call__(self, sequences: Sequences) -> NextLogits:
        length = sequences.shape[1]
        from_start = np.take_along_axis(sequences, (np.arange(length) + self._padding[:, None]) % length, axis=1)
        padded = np.pad(from_start, [(0, 0), (0, min(bucket(length), self._longest) - length)])
        return _logits_at(self._model, jax.device_put(padded), length - 1 - self._padding)


def _takes_one_argument(model: Any) -> bool:
    try:
        inspect.signature(model).bind("tokens")
    except TypeError:
        return False
    return True


@nnx.jit
def _logits_at(model: Any, tokens: Tokens, positions: Int[Array, " batch"]) -> NextLogits:
    return model(tokens)[jnp.arange(len(tokens)), positions].astype(jnp.float32)
