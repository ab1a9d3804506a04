"""Opens a source of text or of tokens. Text is tokenised once, into a pair that is named for its content."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxmuon.data.files.kinds import RECORD_SUFFIX, FileKind
from jaxmuon.data.files.readers import FIRST_READER, READER
from jaxmuon.data.files.stamps import file_hashes
from jaxmuon.data.text.corpus import Corpus
from jaxmuon.data.text.pairs import Pair, open_pair, open_pairs
from jaxmuon.data.text.prepare import prepare
from jaxmuon.data.tokenizers.tokenizer import Tokenizer
from jaxmuon.io.writing import write_atomic


def open_text(
    files: Mapping[Path, FileKind],
    tokenizer: Tokenizer,
    text_key: str,
    cache: Path,
    reader: int = READER,
    *,
    is_resumed: bool = False,
) -> tuple[list[Pair], int]:
    """A source's tokens, and how many of its texts are null. A resumed run is refused no file that it began with."""
    pairs = [path for path, kind in files.items() if kind == "tokens"]
    texts = [path for path, kind in files.items() if kind != "tokens"]
    if pairs and texts:
        raise ValueError(f"{pairs[0]} holds tokens and {texts[0]} text, perhaps the same. Name one kind in a source.")
    if pairs:
        return open_pairs(pairs, cache), 0
    prefix = cache / _cache_key(files, tokenizer, text_key, cache, reader)
    with contextlib.suppress(ValueError, FileNotFoundError):  # It is absent or damaged.
        return _open_cached(prefix, reader)
    prefix.with_suffix(".bin").unlink(missing_ok=True)
    counts = prepare(files, tokenizer, prefix, text_key, trusts_quotes=is_resumed)
    with write_atomic(prefix.with_suffix(".nulls")) as note:
        note.write(str(counts.nulls).encode())
    return _open_cached(prefix, reader)


def cached_corpora(others_cache: Path, cache: Path) -> Iterator[Corpus]:
    """All that is whole in another run's cache, which is left as it is."""
    for index in sorted(others_cache.glob("*.idx")):
        with contextlib.suppress(ValueError, OSError):
            yield Corpus([open_pair(index, cache, may_write_beside=False)])


def _open_cached(prefix: Path, reader: int) -> tuple[list[Pair], int]:
    note = prefix.with_suffix(".nulls")
    has_no_nulls = reader == FIRST_READER and not note.exists()  # It refused a null, and so left no note.
    nulls = 0 if has_no_nulls else int(note.read_bytes())
    if reader == READER:
        prefix.with_suffix(RECORD_SUFFIX).stat()  # Without that, damage could not be seen.
    pair = open_pair(prefix.with_suffix(".idx"), prefix.parent)
    pair.record.read_catalog()  # Damage there must show while the pair can still be made again.
    return [pair], nulls


def _cache_key(texts: Mapping[Path, FileKind], tokenizer: Tokenizer, text_key: str, cache: Path, reader: int) -> str:
    """A hash of everything that the tokens depend on."""
    digest = hashlib.sha256(repr((text_key, sorted(tokenizer.files.items()))).encode())
    if reader != FIRST_READER:  # Its runs find the pairs that they have.
        digest.update(f"reader {reader}".encode())
    for kind, content in zip(texts.values(), file_hashes(texts, cache), strict=True):
        digest.update(kind.encode() + content)
    return digest.hexdigest()[:32]
