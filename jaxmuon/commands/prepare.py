"""`jaxmuon prepare`: text to a Megatron pair."""

import os
from argparse import Namespace
from pathlib import Path

from jaxmuon.commands.errors import checking, tidying_on_signals
from jaxmuon.data.files.finding import DEFAULT_TEXT_KEY, find_files
from jaxmuon.data.text.prepare import describe_nulls, prepare
from jaxmuon.data.tokenizers.tokenizer import describe_ending, load_tokenizer
from jaxmuon.io.console import show
from jaxmuon.io.paths import require_local


def run(arguments: Namespace) -> None:
    with checking(), tidying_on_signals():
        require_local("--out", arguments.out)
        prefix = Path(arguments.out.removesuffix(".bin").removesuffix(".idx"))
        if os.path.basename(arguments.out) in ("", ".", ".."):
            raise ValueError(f"--out is a folder. Give the start of the files' names too, as in {prefix / 'corpus'}.")
        found = find_files(arguments.files, arguments.text_key)
        tokenizer = load_tokenizer(arguments.tokenizer)
        text_key = DEFAULT_TEXT_KEY if arguments.text_key is None else arguments.text_key
        documents, tokens, nulls = prepare(found.files, tokenizer, prefix, text_key)
    show(f"Files      {found.describe()}")
    show(f"Documents  {documents:,}{describe_nulls(nulls)}")
    show(f"Tokens     {tokens:,}, {describe_ending(tokenizer)}, in {prefix}.bin and .idx")
