"""A vocabulary in tiktoken's format, laid out as Kimi's is."""

import base64
import json
import random

import pytest

from jaxmuon.data import load_tokenizer
from jaxmuon.data.files.documents import TextChunk

NOT_HAN = r"&&[^\p{Han}]]"
WORDS = [r"[\p{Han}]+", rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}{NOT_HAN}*[\p{{Ll}}\p{{Lo}}{NOT_HAN}+(?i:'s)?"]
WORDS += [r"\p{Lu}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
PIECES = [*"abcAB 1\n.", "'S", "  ", "日", "本", "の", "é", "🙂"]


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 40))) for _ in range(count)]


@pytest.fixture
def ranks():
    """Random runs of bytes, so that many tokens can be made in several ways, and some in none."""
    rng, sample = random.Random(0), "".join(texts(200, 0)).encode()
    runs = [sample[start : start + rng.randint(2, 5)] for start in rng.choices(range(len(sample) - 5), k=1500)]
    return {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([n]) for n in range(256)), *runs]))}


@pytest.fixture
def folder(ranks, tmp_path):
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\r\n" % (base64.b64encode(x), n) for x, n in ranks.items())
    )
    (tmp_path / "tokenization_a.py").write_text(f"raise SystemExit\nclass T:\n    pat_str = '|'.join({WORDS!r})")
    added = {len(ranks): {"content": "[BOS]"}, len(ranks) + 3: {"content": "[EOS]", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.slow
def test_the_tokens_are_those_of_tiktoken(folder, ranks):
    specials = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 3}
    peer = pytest.importorskip("tiktoken").Encoding(
        "a", pat_str="|".join(WORDS), mergeable_ranks=ranks, special_tokens=specials
    )
    samples = [*texts(2000, 1), "a[EOS] b[BOS]"]
    encoded = load_tokenizer(str(folder)).encode([TextChunk("", text, is_last=True) for text in samples])
    assert [ids.tolist() for ids in encoded] == [peer.encode(text, allowed_special="all") for text in samples]


def test_it_ends_documents_as_its_config_says_and_is_refused_if_a_file_is_cut_or_missing(folder, ranks):
    tokenizer = load_tokenizer(str(folder))
    assert (tokenizer.start, tokenizer.end, tokenizer.size) == ((), (len(ranks) + 3,), len(ranks) + 4)
    (folder / "tokenization_a.py").unlink()
    with pytest.raises(ValueError, match=r'nothing says how it splits words.*"pat_str"'):
        load_tokenizer(str(folder))
    (folder / "tiktoken.model").write_bytes((folder / "tiktoken.model").read_bytes()[:500])
    with pytest.raises(ValueError, match=r"tiktoken\.model.*(cut short|is not a token)"):
        load_tokenizer(str(folder))
