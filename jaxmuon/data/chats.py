"""One source of chats: tokenised once into a cache, with a loss mask, and read from there in any order.

The cache has a Megatron pair whose numbers are twice each token, plus one if it is trained, so that tokens and mask
cannot fall out of step. An `.npz` beside it describes the sequences. That is written last, and marks the pair as whole.
"""

import array
import datetime
import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxmuon.data.chat_fitting import ChatFitter
from jaxmuon.data.chat_masks import Mask, encode_transcripts
from jaxmuon.data.chat_records import Chat, read_chats
from jaxmuon.data.chat_remarks import Remark, Remarks, describe_remarks
from jaxmuon.data.chat_template import ChatTemplate, find_templates
from jaxmuon.data.chat_turns import Transcript, TurnFinder
from jaxmuon.data.corpus import Corpus, Fingerprint
from jaxmuon.data.kinds import FileKind
from jaxmuon.data.megatron import write_pair
from jaxmuon.data.progress import reading_with_progress
from jaxmuon.data.tokenizer import Ids, Tokenizer

_RULES = 1  # The version of the rules by which chats become tokens and masks. A change to them needs new cache names.


class Chats:
    """The sequences of a source of chats. A chat gives one, or several if its template rewrites earlier turns.

    Attributes:
        lengths: Each sequence's tokens, up to and including its last trained one.
        chat_numbers: Which chat each sequence is from, rising from 0 without gaps.
        stem: The name of its files in the cache, without their suffixes.
        date: The day that its template prints, if it prints one.
        notes: The end of a line about the source.
    """

    def __init__(self, prefix: Path, vocab_size: int, date: datetime.date | None) -> None:
        with np.load(prefix.with_suffix(".npz")) as summary:
            self.lengths: Int[np.ndarray, " sequences"] = summary["lengths"]
            self.chat_numbers: Int[np.ndarray, " sequences"] = summary["chat_numbers"]
            self.notes, largest = str(summary["notes"]), int(summary["largest_token"])
        if largest >= vocab_size:
            raise ValueError(
                f"The chats have the token {largest}, outside the vocabulary: model.vocab_size is {vocab_size}. "
                "Is data.tokenizer another model's?"
            )
        self.stem, self.date = prefix.name, date
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._stream = Corpus([prefix.with_suffix(".idx")], 2 * vocab_size)

    def read(self, n: int) -> tuple[Ids, Mask]:
        """The tokens of sequence `n`, and for each whether the model is trained to predict it."""
        start = int(self._starts[n])
        numbers = self._stream.read(start, start + int(self.lengths[n]))
        return numbers >> 1, (numbers & 1).astype(bool)

    def fingerprint(self) -> Fingerprint:
        """Identifies the tokens, the mask and the boundaries. Only trained tokens are counted."""
        stream = self._stream.fingerprint()
        digest = hashlib.sha256(stream.digest.encode())
        for numbers in (self.lengths, self.chat_numbers):
            digest.update(numbers.astype("<i8").data)
        return Fingerprint(digest.hexdigest(), stream.counts[1::2])


def open_chats(
    files: Mapping[Path, FileKind],
    tokenizer: Tokenizer,
    cache: Path,
    vocab_size: int,
    date: datetime.date | None = None,
) -> Chats:
    """Tokenises the chats in `files`, unless the folder `cache` has them already. `date` is by default today's."""
    prints_date = any("strftime_now" in source for source in find_templates(tokenizer.files).values())
    date = (date or _today()) if prints_date else None
    prefix = cache / _cache_key(files, tokenizer, date)
    if not all(prefix.with_suffix(suffix).exists() for suffix in (".bin", ".idx", ".npz")):
        _write_chats(files, tokenizer, date, prefix)
    return Chats(prefix, vocab_size, date)


def _cache_key(files: Mapping[Path, FileKind], tokenizer: Tokenizer, date: datetime.date | None) -> str:
    """A hash of everything that the tokens depend on."""
    digest = hashlib.sha256(f"chats {_RULES} {date}".encode())
    for name, content in sorted(tokenizer.files.items()):
        digest.update(name.encode() + hashlib.sha256(content).digest())
    for path, kind in files.items():
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file, and cannot be read twice. Save the chats in one.")
        with path.open("rb") as file:
            digest.update(kind.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _today() -> datetime.date:
    if not (epoch := os.environ.get("SOURCE_DATE_EPOCH")):  # The convention of reproducible builds.
        return datetime.date.today()
    if not epoch.isdecimal():
        raise ValueError(f"SOURCE_DATE_EPOCH must be a number of seconds since 1970, but is {epoch!r}.")
    return datetime.datetime.fromtimestamp(int(epoch), datetime.UTC).date()


def _write_chats(
    files: Mapping[Path, FileKind], tokenizer: Tokenizer, today: datetime.date | None, prefix: Path
) -> None:
    template, remarks = ChatTemplate(tokenizer, today), Remarks()
    lengths, chat_numbers, largest = array.array("q"), array.array("q"), 0

    def stored_sequences(chats: Iterable[Chat]) -> Iterator[tuple[Ids, bool]]:
        nonlocal largest
        for chat_number, ids, trained in _sequences(chats, template, remarks):
            lengths.append(len(ids))
            chat_numbers.append(chat_number)
            largest = max(largest, int(ids.max()))
            yield 2 * ids + trained, True
        if not lengths:
            source = f"{next(iter(files))}{' or the files after it' if len(files) > 1 else ''}"
            raise ValueError(f"No chat in {source} has an assistant turn to train{describe_remarks(remarks)}.")

    for suffix in (".npz", ".bin"):
        prefix.with_suffix(suffix).unlink(missing_ok=True)
    with reading_with_progress(files, read_chats) as chats:
        write_pair(prefix, stored_sequences(chats), 2 * tokenizer.size)
    notes = describe_remarks(remarks) + (f"; the template's date is {today}" if today else "")
    if not template.end_of_turn:
        notes += "; the template ends a turn with no special token, so the model learns none to stop at"
    summary = io.BytesIO()
    np.savez(summary, lengths=lengths, chat_numbers=chat_numbers, largest_token=largest, notes=notes)
    _write_whole(prefix.with_suffix(".npz"), summary.getvalue())


def _sequences(chats: Iterable[Chat], template: ChatTemplate, remarks: Remarks) -> Iterator[tuple[int, Ids, Mask]]:
    """Each sequence up to its last trained token, after the number of its chat."""
    ahead, behind = itertools.tee(_transcripts(chats, template, remarks))
    encoded = encode_transcripts(template, (transcript for _, _, transcript in ahead))
    for (chat_number, where, _), (ids, trained) in zip(behind, encoded, strict=True):
        if not trained.any():
            raise ValueError(f"{where}: The chat template gives an assistant turn no token to train.")
        length = np.flatnonzero(trained)[-1] + 1
        yield chat_number, ids[:length], trained[:length]


def _transcripts(
    chats: Iterable[Chat], template: ChatTemplate, remarks: Remarks
) -> Iterator[tuple[int, str, Transcript]]:
    """Each transcript, after the number of its chat among those that have any, and where that is."""
    fitter, finder = ChatFitter(template, remarks), TurnFinder(template, remarks)
    number = 0
    for where, messages, tools in chats:
        if messages is None:
            remarks[Remark.NULL] += 1
            continue
        try:
            transcripts = finder.transcripts(fitter.fit(messages, tools), tools)
            for transcript in transcripts:
                transcript.text.encode()  # JSON can spell a lone surrogate, which no tokenizer takes.
        except UnicodeEncodeError as error:
            raise ValueError(f"{where} has half of a character, {error.object[error.start]!r}.") from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        yield from ((number, where, transcript) for transcript in transcripts)
        number += bool(transcripts)


def _write_whole(path: Path, content: bytes) -> None:
    """A stop at any point leaves the file complete or absent."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # A failed write names no file.
        raise OSError(error.errno, error.strerror, str(path)) from None
