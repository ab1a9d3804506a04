"""Which tokenizer a run has, and that its sources, its model and its parent all mean the same by a token."""

from collections.abc import Sequence
from pathlib import Path

from jaxmuon.data import (
    BYTES,
    ByteTokenizer,
    Chats,
    Tokenizer,
    TokenizerId,
    describe_ending,
    first_difference,
    identify,
    load_tokenizer,
    tokenizer_of_reader,
)
from jaxmuon.data.tokenizers.tokenizer_files import MAIN_FILES, has_tokenizer
from jaxmuon.io.hub import fetch
from jaxmuon.io.paths import as_path, is_file, is_folder
from jaxmuon.models.hf import adapters_base
from jaxmuon.training.config.specs import DataSpec
from jaxmuon.training.inputs.data_state import DataState
from jaxmuon.training.inputs.sources import SourceFiles, TokenizedSource


def check_tokens(
    sources: Sequence[TokenizedSource], tokenizer: Tokenizer | None, vocab_size: int, earlier: DataState | None
) -> TokenizerId:
    """Returns the one tokenizer that the run has and that prepared its pairs, as far as anything says."""
    expected = TokenizerId()
    if tokenizer:
        expected = identify(tokenizer)
    elif earlier:
        expected = TokenizerId(*earlier.records[0].get("tokenizer", ()))
    for found, tokens, _ in sources:
        prepared = [] if isinstance(tokens, Chats) or found.has_text or found.is_resumed else tokens.pairs
        for pair in prepared:
            maker = pair.record.tokenizer
            if maker.digest and expected.digest not in ("", maker.digest):
                raise ValueError(
                    f"{found.key}: {pair.file.path} was prepared with the tokenizer {maker.name}, but the run's tokens "
                    f"are those of {expected.name}. Prepare it again with that one."
                )
            expected = expected if expected.digest else maker
        if tokens.largest_token >= vocab_size:
            size = max(tokens.largest_token + 1, tokenizer.size if tokenizer else 0)
            raise ValueError(
                f"{found.key}: {found.name} has the token {tokens.largest_token}, outside the vocabulary: "
                f"model.vocab_size is {vocab_size}. Is the tokenizer another model's? If it only has tokens more, "
                f"model.vocab_size={size} gives a new or a pretrained model room for them."
            )
    return expected


def choose_tokenizer(spec: DataSpec, sources: Sequence[SourceFiles], stored: Path | None) -> Tokenizer | None:
    """None if the tokens come ready-made, and nothing says from which. `stored` is a run's copy, to use first."""
    model = spec.tokens
    name = str(stored) if stored else spec.data.tokenizer
    has_text = any(source.has_text for source in sources)
    revision = model.revision if name == model.pretrained else None
    if name is None and model.pretrained:
        pretrained, revision = pretrained_tokenizer(model.pretrained, model.revision)
        folder = as_path(pretrained)
        if not folder.is_dir() or has_tokenizer(folder):
            name = pretrained
        elif has_text and model.vocab_size != ByteTokenizer.size:
            raise ValueError(f"{folder} has no tokenizer.json. Name the model's tokenizer with data.tokenizer.")
    if name is None and not has_text:
        return None
    reader = min(source.reader for source in sources)
    try:
        tokenizer = tokenizer_of_reader(reader, name or BYTES, revision, for_chats=spec.data.is_chat)
    except ValueError as error:
        raise ValueError(f"data.tokenizer: {error}") from None
    if tokenizer.size > model.vocab_size and not model.is_trained:
        raise ValueError(
            f"model.vocab_size is {model.vocab_size}, too few for the tokenizer. Set it to {tokenizer.size}."
        )
    return tokenizer


def pretrained_tokenizer(name: str, revision: str | None) -> tuple[str, str | None]:
    """Where a model's tokenizer is, and at which revision. An adapter's folder may leave it to its base."""
    base = adapters_base(name, revision)
    if base is None or has_tokenizer(fetch(name, revision, MAIN_FILES).folder):
        return name, revision
    return base.name, base.revision


def stored_tokenizer(spec: DataSpec, earlier: DataState | None) -> Path | None:
    """The copy in the folder of the run that it goes on from, if the tokenizer may have changed or gone since."""
    name = spec.tokenizer_name
    if not earlier or not name or name == BYTES or is_file(as_path(name)) or is_folder(as_path(name)):
        return None
    return earlier.folder.tokenizer_copy() if name == earlier.spec.tokenizer_name else None


def check_suits_parent(tokenizer: Tokenizer, spec: DataSpec, parent: DataState) -> None:
    """A branch's may have another chat template or other added tokens, and must otherwise be the parent's."""
    if not parent.folder.tokenizer_copy():
        if not spec.tokenizer_name:
            raise ValueError("init_from's run had ready-made tokens. Name their tokenizer with data.tokenizer.")
        return
    parents = load_tokenizer(str(parent.folder.tokenizer))
    token = first_difference(parents, tokenizer)
    are_both_text = spec.data.format == parent.spec.data.format == "text"
    if token is not None:
        problem = f"its token {token} is not the one that init_from's run has learnt"
    elif tokenizer.size > max(parents.size, spec.tokens.vocab_size):
        problem = f"its {tokenizer.size:,} tokens are too many for the model of init_from"
    elif are_both_text and (tokenizer.start, tokenizer.end) != (parents.start, parents.end):
        # No document of the parent's would be known again.
        problem = f"it marks documents otherwise than init_from's run, {describe_ending(parents)}"
    else:
        return
    raise ValueError(
        f"data.tokenizer is {spec.data.tokenizer}, but {problem}. Leave it out, or for chats, name a copy of "
        f"{parent.folder.tokenizer} with a chat_template.jinja in it."
    )
