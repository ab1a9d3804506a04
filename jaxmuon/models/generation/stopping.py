"""The tokens at which a model stops."""

from typing import Any, NamedTuple

from jaxmuon.models.generation.settings import generation_config_of


class Stopping(NamedTuple):
    """The stop tokens, and the padding token if there is one."""

    tokens: tuple[int, ...]
    padding: int | None = None

    @property
    def filler(self) -> int:
        """What follows a row's stop token while other rows go on, as in transformers."""
        return self.tokens[0] if self.padding is None else self.padding


def stopping_of(model: Any) -> Stopping:
    """Each setting is that of the generation config that the model was loaded with, or else of its own config."""
    generation = generation_config_of(model)

    def tokens(name: str) -> tuple[int, ...]:
        value = generation.get(name)
        if value is None:
            value = getattr(getattr(model, "config", None), name, None)
        ids = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(type(token) is int for token in ids):
            raise ValueError(f"The model's {name} is {value!r}, but must be a token's number, or a list of them.")
        return tuple(token for token in ids if token >= 0)  # Some releases write -1 for none.

    return Stopping(tokens("eos_token_id"), next(iter(tokens("pad_token_id")), None))
