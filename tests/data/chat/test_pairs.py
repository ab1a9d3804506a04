"""Records of preferences: the forms that are read, and what is refused."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxmuon.data import ByteTokenizer, Catalog, Pairs, PairSource, load_tokenizer, open_chats
from jaxmuon.data.sampling.holding_out import History, hold_out_groups

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def opened(tmp_path):
    for name, content in (ByteTokenizer().files | {"chat_template.jinja": TEMPLATE.encode()}).items():
        (tmp_path / name).write_bytes(content)

    def open_pairs(*records, kind="json"):
        path = tmp_path / f"pairs.{kind}"
        if kind == "json":
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
        return open_chats({path: kind}, load_tokenizer(str(tmp_path)), tmp_path / "cache", kind=Pairs)

    return open_pairs


def texts(pairs):
    """Each sequence, with what is trained in capitals."""
    sequences = map(pairs.read, range(len(pairs.catalog)), pairs.catalog.lengths.tolist())
    return [
        "".join(chr(x).upper() if is_trained else chr(x) for x, is_trained in zip(*s, strict=True)) for s in sequences
    ]


WHOLE = {"chosen": [user("q"), reply("yes")], "rejected": [user("q"), reply("no")]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("q")], "chosen": [reply("yes")], "rejected": [reply("no")]},
        {"prompt": "q", "chosen": [reply("yes")], "rejected": [reply("no")]},
        {"prompt": [user("q")], "chosen": "yes", "rejected": "no"},
        WHOLE,
        WHOLE | {"prompt": [user("q")]},
        WHOLE | {"prompt": "q", "messages": WHOLE["chosen"], "score_chosen": 8.0},
    ],
)
@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_every_form_of_a_chat_gives_the_same(opened, record, kind):
    assert texts(opened(record, kind=kind)) == ["u:q;a:YES;", "u:q;a:NO;"]


def test_text_has_no_template_and_earlier_replies_are_prompt(opened):
    history = [user("hi"), reply("yo")]
    pairs = opened(
        {"prompt": "it is", "chosen": " red", "rejected": " blue"},
        {"chosen": "it is red", "rejected": "it is blue"},
        {side: history + turns for side, turns in WHOLE.items()} | {"system": "be"},
    )
    assert texts(pairs) == [*2 * ["it is RED", "it is BLUE"], "s:be;u:hi;a:yo;u:q;a:YES;", "s:be;u:hi;a:yo;u:q;a:NO;"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "are equal"),
        (WHOLE | {"rejected": [user("q"), reply("yes") | {"id": 3}]}, "are equal"),
        (WHOLE | {"rejected": [user("other"), reply("no")]}, "other prompts"),
        (WHOLE | {"prompt": "q", "rejected": [user("other"), reply("no")]}, "other prompts"),
        ({"chosen": [reply("yes")], "rejected": [reply("no")]}, "other prompts, or none"),
        ({"chosen": "yes", "rejected": "no"}, "other prompts, or none"),
        ({"chosen": "What? 2", "rejected": "Who? me"}, "other prompts, or none"),
        ({"question": "q", "chosen": "it is", "rejected": "it is not"}, "'question', but no 'prompt'"),
        (WHOLE | {"rejected": [user("q")]}, "no reply in which they differ"),
        (WHOLE | {"rejected": "no"}, "must both be text"),
        (WHOLE | {"rejected": None}, "has no 'rejected'"),
        (WHOLE | {"weight": 2}, "'weight'"),
        ({"prompt": "q", "chosen": 1, "rejected": 0}, "must be text or a list"),
    ],
)
def test_a_bad_pair_is_named_by_its_line(opened, record, message):
    with pytest.raises(ValueError, match=f"pairs.json, line 2.*{message}"):
        opened(WHOLE, record)


def test_a_pair_lies_in_one_row_whole_or_not_at_all(opened):
    pairs = opened(*({"prompt": "q", "chosen": "a" * n, "rejected": "bb"} for n in (1, 5, 30, 2, 4)))
    assert pairs.seq_len_for(0) == 32
    source = PairSource(pairs, pairs.fitting_lengths(10), 10)
    assert sum(map(source.target_count, range(len(source)))) == 4
    for row in map(source.read_packed, range(len(source))):
        is_real = row.segment_ids >= 0
        np.testing.assert_array_equal(row.targets[is_real], np.where(row.segment_ids[is_real] % 2, *b"ba"))


def test_a_prompt_is_held_out_with_all_its_pairs_and_never_once_a_side_has_been_trained():
    catalog = Catalog(np.arange(12, dtype=np.uint64), np.full(12, 5))
    prompts = np.uint64([1, 2, 3, 2, 4, 4]).repeat(2)
    split = hold_out_groups(catalog, prompts, 0.5, History(trained=[catalog[np.array([10])]]))
    assert prompts[split.is_held_out].tolist() == [2, 2, 3, 3, 2, 2]
