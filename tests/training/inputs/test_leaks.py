"""What is scored is not trained on, by this run or an earlier one. Each word of these texts is in one document."""

import collections
import re
import shutil
from pathlib import Path

import pytest
from phases import Phase, write_records
from runs import DATA

from jaxmuon.cli import main
from jaxmuon.data import stream_decoded

TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
CHAT = "data.format=chat", "data.tokenizer=tokenizer", "data.seq_len=40"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, first in {"a": 0, "b": 40, "c": 80}.items():
        write_records(f"{name}.jsonl", texts(range(first, first + 40)))
    shutil.copytree(DATA / "tokenizers" / "byte_level", "tokenizer")
    Path("tokenizer/chat_template.jinja").write_text(TEMPLATE)


def texts(numbers):
    """Of eight bytes each, so that a sample's inputs are one document."""
    return [{"text": f"[{n:06}]"} for n in numbers]


def chats(numbers):
    return [
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"[{n}]"}]} for n in numbers
    ]


def numbers_in(data, rows):
    text = "".join("".join(stream_decoded(data.tokenizer, [], row.tolist())) for row in rows) if data.tokenizer else ""
    text = text or "".join(bytes(row.tolist()).decode() for row in rows)
    return [int(number) for number in re.findall(r"\[(\d+)\]", text)]


def inputs(data, sources):
    return numbers_in(data, [source.read_packed(n).tokens for source in sources for n in range(len(source))])


def drawn(phase):
    batches = phase.data.batches(lambda _: slice(None))
    return numbers_in(phase.data, [row[:-1] for step in range(phase.config.steps) for row in batches[step]])


@pytest.mark.parametrize(("make", "settings", "held_out"), [(texts, (), range(35, 39)), (chats, CHAT, range(36, 40))])
def test_a_set_that_is_repeated_holds_out_what_it_would_once(make, settings, held_out):
    write_records("thrice.jsonl", make(range(40)) * 3)
    data = Phase("data.path=thrice.jsonl", "data.held_out=0.1", *settings).data
    assert sorted(inputs(data, data.held_out)) == list(held_out)
    assert set(inputs(data, data.training)).isdisjoint(held_out)
    assert collections.Counter(inputs(data, data.training))[0] == 3


def test_every_copy_of_a_single_long_text_loses_its_end():
    for name in ("one.txt", "two.txt"):
        Path(name).write_text("".join(record["text"] for record in texts(range(41))))
    data = Phase("data.path=[one.txt, two.txt]", "data.held_out=0.25").data
    assert inputs(data, data.held_out) == list(range(30, 40))
    assert max(inputs(data, data.training)) == 29


def test_what_one_source_holds_out_no_other_trains_on_even_as_prepared_tokens():
    write_records("copy.jsonl", texts(range(39, -1, -1)))
    main(["prepare", "copy.jsonl", "--tokenizer", "bytes", "--out", "pair"])
    data = Phase("data.path={a.jsonl: 1, pair: 1}", "data.held_out=0.1").data
    held_out = inputs(data, data.held_out)
    assert len(held_out) == 8
    assert set(held_out).isdisjoint(inputs(data, data.training))


def test_a_file_is_in_only_one_source():
    Path("link.jsonl").symlink_to("a.jsonl")
    with pytest.raises(ValueError, match=r"has link\.jsonl in both a\.jsonl and link\.jsonl"):
        Phase("data.path={a.jsonl: 1, link.jsonl: 1}")


def test_eval_data_is_scored_without_trained_documents_or_refused_if_those_are_most():
    write_records("test.jsonl", texts([3, *range(100, 110)]))
    data = Phase("data.path=a.jsonl", "eval.data.x=test.jsonl").data
    assert inputs(data, data.validation.values()) == list(range(100, 109))
    shutil.copy("a.jsonl", "copy.jsonl")
    with pytest.raises(ValueError, match=r"eval\.data\.x: 9\d\.\d% of copy\.jsonl is in documents that"):
        Phase("data.path=a.jsonl", "eval.data.x=copy.jsonl")


def test_a_chat_is_known_in_another_format_and_under_another_template():
    write_records("chats.jsonl", chats(range(20)))
    write_records("alpaca.jsonl", [{"instruction": "?", "output": f"[{n}]"} for n in (50, 51, *range(10))])
    parent = Phase("data.path=chats.jsonl", *CHAT)
    Path("tokenizer/chat_template.jinja").write_text("Another " + TEMPLATE)
    data = parent.branch("data.path=alpaca.jsonl", *CHAT, "data.held_out=0.5").data
    assert sorted(inputs(data, data.held_out)) == [50, 51]


def test_a_chat_is_known_with_a_system_prompt_and_a_turn_after_its_last_reply():
    write_records("chats.jsonl", chats(range(20)))
    thanks = {"role": "user", "content": "Thanks."}
    write_records("more.jsonl", [{"system": "Hi.", "messages": [*x["messages"], thanks]} for x in chats(range(20))])
    with pytest.raises(ValueError, match="is in documents that"):
        Phase("data.path=chats.jsonl", "eval.data.x=more.jsonl", *CHAT)


def test_another_end_token_does_not_hide_documents():
    shutil.copytree("tokenizer", "other")
    Path("other/tokenizer_config.json").write_text('{"eos_token": "a"}')
    main(["prepare", "a.jsonl", "--tokenizer", "tokenizer", "--out", "pair"])
    with pytest.raises(ValueError, match="was prepared with the tokenizer"):
        Phase("data.path=pair", "data.tokenizer=other", "eval.data.x=a.jsonl")
    with pytest.raises(ValueError, match="marks documents otherwise"):
        Phase("data.path=a.jsonl", "data.tokenizer=tokenizer").branch("data.path=b.jsonl", "data.tokenizer=other")


def test_a_grandparents_documents_are_known_once_its_data_and_folder_are_gone():
    first = Phase("data.path=a.jsonl", "data.held_out=0")
    second = first.branch("data.path=b.jsonl")
    shutil.rmtree(first.folder.path)
    Path("a.jsonl").unlink()
    write_records("mixed.jsonl", texts([*range(100, 130), *range(10)]))
    third = second.branch("data.path=mixed.jsonl", "data.held_out=0.1")
    assert inputs(third.data, third.data.held_out) == list(range(125, 129))
    assert inputs(third.data, third.resumed().held_out) == list(range(125, 129))
    write_records("old.jsonl", texts(range(10)))
    with pytest.raises(ValueError, match="this run or an earlier one trains on"):
        second.branch("data.path=c.jsonl", "eval.data.old=old.jsonl")
    next(second.folder.documents.iterdir()).write_bytes(b"")
    with pytest.raises(ValueError, match="is missing or damaged"):
        second.branch("data.path=c.jsonl")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[a.jsonl, b.jsonl]", "[a.jsonl, b.jsonl, c.jsonl]"),
        ("[a.jsonl, b.jsonl]", "[c.jsonl, a.jsonl, b.jsonl]"),
        ("[a.jsonl, b.jsonl, c.jsonl]", "[b.jsonl, c.jsonl]"),
    ],
)
def test_a_source_with_a_file_more_or_less_keeps_its_place_and_its_held_out_part(before, after):
    parent = Phase(f"data.path={before}", "steps=8")
    branch = parent.branch(f"data.path={after}", "steps=8")
    assert inputs(branch.data, branch.data.held_out) == inputs(parent.data, parent.data.held_out)
    assert set(inputs(parent.data, parent.data.held_out)).isdisjoint(inputs(branch.data, branch.data.training))
    assert drawn(branch)
    assert set(drawn(branch)).isdisjoint(drawn(parent))
    resumed = branch.resumed().batches(lambda _: slice(None))
    assert (resumed[5] == branch.data.batches(lambda _: slice(None))[5]).all()


def test_sources_that_are_joined_keep_their_places():
    settings = "data.held_out=0", "steps=5"
    first = Phase("data.path={a.jsonl: 1, b.jsonl: 1}", *settings)
    second = first.branch("data.path=[a.jsonl, b.jsonl]", *settings)
    third = second.branch("data.path=[b.jsonl, a.jsonl]", *settings)
    read = drawn(first) + drawn(second) + drawn(third)
    assert len(set(read)) == len(read) == 60
