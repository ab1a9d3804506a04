"""Small sources of text, from their documents' tokens."""

import numpy as np

from jaxmuon.data import Corpus, Excerpt, TextSource
from jaxmuon.data.sampling.holding_out import History, hold_out, trainable, unseen_from
from jaxmuon.data.text.pair_writer import write_pair
from jaxmuon.data.text.pairs import open_pair


def corpus_of(folder, *files):
    """Each file is a list of documents."""
    prefixes = [folder / f"{len(list(folder.iterdir()))}-{n}" for n in range(len(files))]
    for prefix, documents in zip(prefixes, files, strict=True):
        write_pair(prefix, [(np.array(tokens, int), True) for tokens in documents], 2000)
    return Corpus([open_pair(prefix.with_suffix(".idx"), folder) for prefix in prefixes])


def split_samples(corpus, seq_len, share, weight=1):
    split = hold_out(corpus.catalog, share, seq_len, History())
    training = Excerpt.of(corpus, 0, trainable(corpus.catalog, [split.limits(corpus.catalog)]))
    held_out = Excerpt.of(corpus, unseen_from(split.seen), corpus.catalog.lengths * split.is_held_out)
    return TextSource(training, seq_len, weight), TextSource(held_out, seq_len, weight)


def all_samples(corpus, seq_len, has_documents):
    return TextSource(
        Excerpt.of(corpus, 0, corpus.catalog.lengths), seq_len, has_documents=has_documents, has_rest=True
    )
