"""`jaxmuon prepare`: text to a Megatron pair."""

import os
from argparse import Namespace
from pathlib import Path

from jaxmuon.commands.errors import checking, tidying_on_signals
from jaxmuon.data.files.finding import DEFAULT_TEXT_KEY, FoundFiles, find_files
from jaxmuon.data.files.layouts import share_name
from jaxmuon.data.text.parts import prepare_in_parts
from jaxmuon.data.text.prepare import describe_nulls
from jaxmuon.data.tokenizers.tokenizer import describe_ending, load_tokenizer
from jaxmuon.io.console import show
from jaxmuon.io.paths import as_path


def run(arguments: Namespace) -> None:
    with checking(), tidying_on_signals():
        prefix = as_path(arguments.out.removesuffix(".bin").removesuffix(".idx"))
        if os.path.basename(arguments.out) in ("", ".", "..") or not prefix.name:
            raise ValueError(f"--out is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}.")
        found = find_files(arguments.files, arguments.text_key)
        if (arguments.processes, arguments.process_id) != (None, None):
            found, prefix = _own_share(found, prefix, arguments.process_id, arguments.processes)
        tokenizer = load_tokenizer(arguments.tokenizer)
        text_key = DEFAULT_TEXT_KEY if arguments.text_key is None else arguments.text_key
        documents, tokens, nulls = prepare_in_parts(found.files, tokenizer, prefix, text_key)
    show(f"Files      {found.describe()}")
    show(f"Documents  {documents:,}{describe_nulls(nulls)}")
    show(f"Tokens     {tokens:,}, {describe_ending(tokenizer)}, in {prefix}.bin and .idx")


def _own_share(found: FoundFiles, prefix: Path, host: int | None, hosts: int | None) -> tuple[FoundFiles, Path]:
    """Each host takes a run of files, so that their pairs in order have the tokens of one host's."""
    if host is None or hosts is None or not 0 <= host < hosts:
        raise ValueError("Give both --processes N and --process-id I, with I from 0 to N - 1.")
    files = list(found.files.items())
    if hosts > len(files):
        raise ValueError(f"--processes is {hosts}, but there are only {len(files)} files to share. Lower it.")
    own = dict(files[host * len(files) // hosts : (host + 1) * len(files) // hosts])
    return found._replace(files=own), prefix.with_name(share_name(prefix.name, host, hosts))
