"""Keys of `config.json` that change nothing here, but that vLLM, SGLang or llama.cpp read."""

from jaxmuon.models.settings import Settings


class ServingConfig(Settings):
    """The section `model.serving`. An export has those that are not null, among its other keys."""

    index_share_for_mtp_iteration: bool | None = None  # Whether later draft tokens reuse the first one's selection.
    moe_router_dtype: str | None = None  # We always route in float32.

    # Other names for the longest context, which the engines prefer to max_position_embeddings.
    max_sequence_length: int | None = None
    max_seq_length: int | None = None
    max_seq_len: int | None = None
    model_max_length: int | None = None
    seq_length: int | None = None
