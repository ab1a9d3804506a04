"""The files and tokenizers of earlier readers. A run that began with one keeps its tokens by these rules.

They are part of the checkpoints' format, faults and all. Under the first, a data set's card is a document, CSV is plain
text, and only `tokenizer.json` adds tokens.
"""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path

from jaxmuon.data.files.finding import FoundFiles, each_once, literal_path
from jaxmuon.data.files.kinds import KINDS, FileKind
from jaxmuon.data.files.readers import READER, SECOND_READER
from jaxmuon.data.tokenizers.special_tokens import (
    GENERATION,
    GENERIC_CLASS,
    SETTINGS,
    SPEC,
    SPECIALS,
    content_of,
    json_object,
)
from jaxmuon.data.tokenizers.tokenizer import BYTES, FileTokenizer, Tokenizer, explaining_faults, load_tokenizer
from jaxmuon.data.tokenizers.tokenizer_files import locate_tokenizer, read_tokenizer_files

_ENDINGS = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".parquet", ".bin", ".idx")
_TOKENIZER_FILES = (SPEC, SETTINGS, SPECIALS, "chat_template.jinja", GENERATION)


def find_legacy_files(names: Sequence[str]) -> FoundFiles:
    paths = []
    skipped = []
    for name in names:
        pattern = os.path.expanduser(name)
        literal = literal_path(pattern)
        before = len(paths)
        for match in [literal] if literal else sorted(map(Path, glob.glob(pattern, recursive=True))):
            if not match.is_dir():
                paths.append(match)
                continue
            for path in sorted(match / inner for inner in glob.glob("**", root_dir=match, recursive=True)):
                if not path.is_dir():
                    (paths if _kind(path) else skipped).append(path)
        if len(paths) == before:
            raise ValueError(f"{name} does not exist, or has none of the files that the run began with.")
    return FoundFiles({path: _kind(path) or "text" for path in each_once(paths)}, skipped, [])


def tokenizer_of_reader(reader: int, name: str, revision: str | None, *, for_chats: bool) -> Tokenizer:
    if reader == READER or name == BYTES:
        return load_tokenizer(name, revision)
    if reader == SECOND_READER:
        return load_tokenizer(name, revision, classes=["GPT2Tokenizer"] if for_chats else [])
    path = locate_tokenizer(name, revision)
    files = {name: content for name, content in read_tokenizer_files(path).items() if name in _TOKENIZER_FILES}
    files.setdefault(SETTINGS, json.dumps({"tokenizer_class": GENERIC_CLASS}).encode())
    with explaining_faults(path):
        settings = json_object(files, SPECIALS) | json_object(files, SETTINGS)
        return FileTokenizer(name, files, json_object(files, SPEC), [], content_of(settings.get("eos_token")))


def _kind(path: Path) -> FileKind | None:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    return KINDS[ending] if ending in _ENDINGS else None
