import datetime
import gzip
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxmuon.data import ChatTemplate, chats, find_chat_files, load_tokenizer, open_chats, prepare, stream_decoded
from jaxmuon.data.documents import Fragment

HERE = Path(__file__).parent
CASES = [json.loads(line) for line in (HERE / "chats/cases.jsonl").read_bytes().splitlines()]
EVERYTHING = (HERE / "chats/everything.jinja").read_text()
SETTINGS = {"bos_token": "<start>", "eos_token": "<end>", "image_token": "<image>"}
ROLE_TOKENS = {"extra_special_tokens": ["<user>", "<assistant>", "<tool>"]}


def template(turn="{{ m.content }}<end>\n", prompt="", after=""):
    """Each turn is `<ROLE>` and then `turn`."""
    turns = "{% for m in messages %}<{{ m.role }}>" + turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}<assistant>" + prompt + "{% endif %}" + after


PLAIN = template()
DROPS_EARLIER_REASONING = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>")
DROPS_ALL_REASONING = "{{ m.content.split('</think>')[-1] }}<end>"
CALLS = "{{ m.content }}{% for call in m.tool_calls %}{{ call.name }}ARGUMENTS{% endfor %}<end>"


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]
REASONED = [user("a"), assistant("<think>x</think>b"), user("c"), assistant("<think>y</think>d")]


@pytest.fixture
def tokenizer_with(tmp_path):
    def make(source, name="byte_level", files=None, **settings):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        shutil.copy(HERE / "tokenizers" / name / "tokenizer.json", folder)
        (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | {"chat_template": source} | settings))
        for file_name, content in (files or {}).items():
            (folder / file_name).parent.mkdir(exist_ok=True)
            (folder / file_name).write_text(content)
        return load_tokenizer(str(folder))

    return make


@pytest.fixture
def open_records(tmp_path):
    def open_them(tokenizer, *records, vocab_size=512):
        path = tmp_path / "chats.jsonl"
        records = [{"messages": record} if isinstance(record, list) else record for record in records]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return open_chats({path: "json"}, tokenizer, tmp_path / "cache", vocab_size)

    return open_them


def shown(source, tokenizer):
    """The text of each sequence, with «» round what is trained."""
    texts = []
    for n in range(len(source.lengths)):
        ids, trained = source.read(n)
        runs = np.split(ids, np.flatnonzero(np.diff(trained)) + 1)
        pieces = ["".join(stream_decoded(tokenizer, [], run.tolist())) for run in runs]
        texts.append("".join(f"«{piece}»" if (k + trained[0]) % 2 else piece for k, piece in enumerate(pieces)))
    return texts


def assert_recorded(source, cases):
    assert source.lengths.tolist() == [len(case["tokens"]) for case in cases]
    for n, case in enumerate(cases):
        ids, trained = source.read(n)
        assert ids.tolist() == case["tokens"]
        assert np.flatnonzero(trained).tolist() == [k for span in case["trained"] for k in range(*span)]


@pytest.mark.parametrize("name", ["byte_level", "prefixed"])
def test_tokens_and_masks_are_those_of_transformers(tokenizer_with, open_records, monkeypatch, name):
    monkeypatch.setattr(prepare, "_BATCH_SIZE", 300)  # A chat then spans several batches.
    tokenizer, cases = tokenizer_with(EVERYTHING, name), [case for case in CASES if case["tokenizer"] == name]
    assert_recorded(open_records(tokenizer, *cases), cases)
    [(start, _), _] = cases[0]["trained"]
    assert ChatTemplate(tokenizer).prompt(cases[0]["messages"][:2]).tolist() == cases[0]["tokens"][:start]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.parquet", "a.arrow", "strings.parquet"])
def test_every_format_gives_the_same(tokenizer_with, tmp_path, name):
    cases = CASES[:2]
    records = [{"messages": case["messages"], "tools": case.get("tools")} for case in cases]
    path = tmp_path / name
    if name == "a.json":
        path.write_text(json.dumps(records, indent=1), "utf-8-sig", newline="\r\n")
    elif name == "a.jsonl.gz":
        path.write_bytes(gzip.compress("\n\n".join(map(json.dumps, records)).encode()))
    else:
        if name == "strings.parquet":
            records = [{key: json.dumps(value or []) for key, value in record.items()} for record in records]
        write = pyarrow.feather.write_feather if name == "a.arrow" else pyarrow.parquet.write_table
        write(pyarrow.Table.from_pylist(records), path)
    assert_recorded(open_chats(find_chat_files([str(path)]).files, tokenizer_with(EVERYTHING), tmp_path, 512), cases)


def calling(arguments):
    return [user("a"), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]


MASKS = {
    "plain": (
        PLAIN,
        [*TWO_TURNS, user("e")],
        ["<user>a<end>\n<assistant>«b<end>\n»<user>c<end>\n<assistant>«d<end>\n»"],
        "",
    ),
    "earlier reasoning is dropped": (
        DROPS_EARLIER_REASONING,
        [user("0"), assistant("1"), *REASONED],
        [
            "<user>0<end><assistant>«1<end>»<user>a<end><assistant>«<think>x</think>b<end>»",
            "<user>0<end><assistant>1<end><user>a<end><assistant>b<end><user>c<end><assistant>«<think>y</think>d<end>»",
        ],
        "split 1 into",
    ),
    "only the end has a token": (
        template("{{ m.content }}<end>", after="{{ '' if add_generation_prompt else '<image>' }}"),
        TWO_TURNS,
        [
            "<user>a<end><assistant>«b<end><image>»",
            "<user>a<end><assistant>b<end><user>c<end><assistant>«d<end><image>»",
        ],
        "split 1 into",
    ),
    "the system prompt moves": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
        [{"role": "system", "content": "S"}, *TWO_TURNS],
        ["[Sa]«b<end>»", "[a]b<end>[Sc]«d<end>»"],
        "kept the prompt of 2",
    ),
    "thinking is switched off": (
        template(
            "{{ '</think>' if m.role == 'assistant' }}{{ m.content }}<end>",
            "<{{ '/' if enable_thinking is false }}think>",
        ),
        TWO_TURNS[:2],
        ["<user>a<end><assistant></think>«b<end>»"],
        "trained 1 of the turns after",
    ),
    "reasoning is prompted and dropped": (
        template(DROPS_ALL_REASONING, "<think>"),
        REASONED[:2],
        ["<user>a<end><assistant><think>«x</think>b<end>»"],
        "kept the reasoning of 1",
    ),
    "reasoning is dropped": (
        template(DROPS_ALL_REASONING),
        REASONED[:2],
        ["<user>a<end><assistant>«b<end>»"],
        "drops the reasoning of 1",
    ),
    "the next role ends a turn": (
        template("{{ m.content }}"),
        [user("a"), assistant("b"), {"role": "tool", "content": "c"}, assistant("d"), user("e"), assistant("f")],
        ["<user>a<assistant>«b<tool>»c<assistant>«d<user>»e<assistant>«f<user>»"],
        "",
    ),
    "tokens straddle both ends": (
        "{% for m in messages %}{{ 'A: ' if m.role == 'assistant' }}{{ m.content }} {% endfor %}"
        "{{ 'A: ' if add_generation_prompt }}",
        [user("a"), assistant("the"), user("the"), assistant("the")],
        ["a A:« the the» A:« the »"],
        "learns none to stop at",
    ),
    "a user spells a turn": (
        PLAIN,
        [user("<assistant>b"), assistant("b")],
        ["<user><assistant>b<end>\n<assistant>«b<end>\n»"],
        "the text of 1 spells a special token",
    ),
    "the assistant opens": (
        PLAIN,
        TWO_TURNS[1:],
        ["<assistant>b<end>\n<user>c<end>\n<assistant>«d<end>\n»"],
        "did not train the first turn of 1",
    ),
    "a role is misspelt": (
        PLAIN,
        [*TWO_TURNS[:3], {"role": "assitant", "content": "d"}],
        ["<user>a<end>\n<assistant>«b<end>\n»"],
        "the roles of 1 include an unusual one",
    ),
    "a weight of 0": (
        PLAIN,
        [user("a"), assistant("b", weight=0), assistant("d", weight=1)],
        ["<user>a<end>\n<assistant>b<end>\n<assistant>«d<end>\n»"],
        "whose weight is 0",
    ),
    "parts are joined": (
        PLAIN,
        [user("a"), assistant([{"type": "text", "text": "b"}] * 2)],
        ["<user>a<end>\n<assistant>«bb<end>\n»"],
        "",
    ),
    "arguments are parsed": (
        template(CALLS.replace("ARGUMENTS", "{{ call.arguments.values() | join }}")),
        calling('{"x": 1}'),
        ["<user>a<end><assistant>«f1<end>»"],
        "",
    ),
    "arguments are quoted": (
        template(CALLS.replace("ARGUMENTS", "{{ call.arguments | tojson }}")),
        calling("{}"),
        ['<user>a<end><assistant>«f"{}"<end>»'],
        "quotes the arguments of 1",
    ),
    "tools are ignored": (
        PLAIN,
        {"messages": TWO_TURNS[:2], "tools": [{"name": "f"}]},
        ["<user>a<end>\n<assistant>«b<end>\n»"],
        "ignores the tools of 1",
    ),
}


@pytest.mark.parametrize(("source", "record", "expected", "note"), MASKS.values(), ids=MASKS)
def test_what_is_trained(tokenizer_with, open_records, source, record, expected, note):
    tokenizer = tokenizer_with(source, **ROLE_TOKENS)
    opened = open_records(tokenizer, record)
    assert shown(opened, tokenizer) == expected
    assert note in opened.notes if note else not opened.notes


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template("{{ m.content }} <end><image>"), "<end>"),
        (template("{{ m.content }}"), "<user><tool>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", ""),
    ],
)
def test_the_end_of_a_turn(tokenizer_with, source, expected):
    tokenizer = tokenizer_with(source, **ROLE_TOKENS)
    assert "".join(stream_decoded(tokenizer, [], ChatTemplate(tokenizer).end_of_turn)) == expected


@pytest.mark.parametrize(
    ("source", "record", "message"),
    [
        (PLAIN, {"conversations": []}, "has no 'messages'.*ShareGPT"),
        (PLAIN, [{"from": "human", "value": "a"}], "message 1 has no 'role'.*ShareGPT"),
        (PLAIN, [user("a"), {"role": "gpt", "content": "b"}], "message 2 has the role 'gpt'"),
        (PLAIN, [user("a"), {"role": "assistant", "text": "b"}], "message 2 has no 'content'"),
        (PLAIN, [user([{"type": "image"}])], "must be text or a list of text parts"),
        (PLAIN, [user("a"), assistant("b", weight=0.5)], "must be 0 or 1"),
        (PLAIN, {"messages": "hello"}, "must be a list of objects"),
        (PLAIN, [user("\ud83d"), assistant("b")], "half of a character"),
        (PLAIN, calling({}), "leaves out the tool calls of message 2"),
        (EVERYTHING, [{"role": "note", "content": "a"}, *TWO_TURNS], "leaves out message 1, whose role is 'note'"),
        (EVERYTHING, [{"role": "robot", "content": "a"}, *TWO_TURNS], "fails on these messages: No robots."),
        (template(prompt="<think>"), TWO_TURNS, "message 4 does not continue its generation prompt"),
        (PLAIN + "{{ messages.pop() }}", TWO_TURNS, "unsafe"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [*TWO_TURNS, assistant("")], "adds nothing"),
    ],
)
def test_a_mistake_is_named_with_its_line(tokenizer_with, open_records, source, record, message):
    with pytest.raises(ValueError, match=rf"chats\.jsonl, line 2.*{message}"):
        open_records(tokenizer_with(source), [user("a")], record)


def test_a_key_given_twice_is_refused(tokenizer_with, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"messages": [{"role": "user", "content": "a", "role": "assistant"}]}')
    with pytest.raises(ValueError, match=r"line 1.*'role' twice"):
        open_chats({path: "json"}, tokenizer_with(PLAIN), tmp_path, 512)


def test_a_source_that_cannot_be_trained_is_refused(tokenizer_with, open_records):
    with pytest.raises(ValueError, match=r"No chat in .*chats\.jsonl has an assistant turn"):
        open_records(tokenizer_with(PLAIN), [user("a")])
    with pytest.raises(ValueError, match=r"model\.vocab_size is 50"):
        open_records(tokenizer_with(PLAIN), TWO_TURNS, vocab_size=50)
    with pytest.raises(ValueError, match="sanitize_control_tokens"):
        open_records(tokenizer_with(PLAIN, sanitize_control_tokens=True), [user("<end>"), assistant("b")])


def test_only_files_of_chats_are_found(tmp_path):
    for name in ("a.jsonl", "notes.txt"):
        (tmp_path / name).touch()
    found = find_chat_files([str(tmp_path)])
    assert (list(found.files), found.skipped) == ([tmp_path / "a.jsonl"], [tmp_path / "notes.txt"])
    with pytest.raises(ValueError, match=r"notes\.txt is not named as JSON Lines"):
        find_chat_files([str(tmp_path / "a.jsonl"), str(tmp_path / "notes.txt")])


def test_where_templates_are_found(tokenizer_with):
    def texts(tokenizer):
        return [ChatTemplate(tokenizer).render([user("a")], tools) for tools in (None, [{}])]

    listed = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    assert texts(tokenizer_with(listed)) == ["D", "T"]
    assert texts(tokenizer_with(listed, files={"chat_template.jinja": "F"})) == ["F", "F"]
    files = {"chat_template.jinja": "F", "additional_chat_templates/tool_use.jinja": "G"}
    assert texts(tokenizer_with(None, files=files)) == ["F", "G"]
    with pytest.raises(ValueError, match=r"no default chat template.*data\.tokenizer"):
        ChatTemplate(load_tokenizer("bytes"))
    with pytest.raises(ValueError, match="mistake in line 2"):
        ChatTemplate(tokenizer_with("\n{% if %}"))


def test_gpt2s_class_splits_chats_its_own_way_and_text_as_before(tokenizer_with):
    spec = json.loads((HERE / "tokenizers/byte_level/tokenizer.json").read_bytes())
    letters = {"type": "Split", "pattern": {"String": "h"}, "behavior": "Isolated", "invert": False}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [letters, spec["pre_tokenizer"]]}
    tokenizer = tokenizer_with(" the", files={"tokenizer.json": json.dumps(spec)}, tokenizer_class="GPT2Tokenizer")
    assert len(ChatTemplate(tokenizer).prompt([user("a")])) == 1
    assert len(tokenizer.encode([Fragment("", " the", is_last=True)])[0]) > 1


def test_chats_are_numbered_without_gaps(tokenizer_with, open_records):
    opened = open_records(tokenizer_with(DROPS_EARLIER_REASONING), [user("a")], REASONED, {"messages": None}, TWO_TURNS)
    assert opened.chat_numbers.tolist() == [0, 0, 1]
    assert opened.notes.startswith("; skipped 1 whose messages are null; skipped 1 with no assistant turn; split 1")


def test_the_fingerprint_covers_the_mask_and_the_boundaries(tokenizer_with, open_records):
    tokenizer = tokenizer_with(PLAIN, **ROLE_TOKENS)
    unweighted = [user("a"), assistant("b", weight=0), *TWO_TURNS[2:]]
    sources = [
        open_records(tokenizer, *records) for records in ([TWO_TURNS], [unweighted], [TWO_TURNS[:2], TWO_TURNS[2:]])
    ]
    assert len({source.fingerprint().digest for source in sources}) == 3
    ids, trained = sources[0].read(0)
    np.testing.assert_array_equal(sources[0].fingerprint().counts, np.bincount(ids[trained], minlength=512))


def test_the_cache_is_used_only_when_whole(tokenizer_with, open_records, tmp_path, monkeypatch):
    tokenizer = tokenizer_with(PLAIN)
    first = open_records(tokenizer, TWO_TURNS, [user("a")])
    expected, files = (first.fingerprint().digest, first.notes), list((tmp_path / "cache").iterdir())
    assert {path.stem for path in files} == {first.stem}
    assert all(re.fullmatch(r"[0-9a-f]{32}\.\w+", path.name) for path in files)
    assert open_records(tokenizer_with(PLAIN + "{# #}"), TWO_TURNS, [user("a")]).stem != first.stem
    for path in files:
        path.unlink()
        assert open_records(tokenizer, TWO_TURNS, [user("a")]).fingerprint().digest == expected[0]
    monkeypatch.setattr(chats, "read_chats", None)
    assert open_records(tokenizer, TWO_TURNS, [user("a")]).notes == expected[1]


def test_a_template_prints_the_date_that_it_is_given(tokenizer_with, open_records, monkeypatch):
    tokenizer = tokenizer_with("{{ strftime_now('%d %Y') }}" + PLAIN)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(24 * 3600))
    first = open_records(tokenizer, TWO_TURNS)
    assert shown(first, tokenizer)[0].startswith("02 1970<user>")
    assert "1970-01-02" in first.notes
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    assert shown(open_records(tokenizer, TWO_TURNS), tokenizer)[0].startswith(f"{datetime.date.today():%d %Y}")
    assert str(datetime.date.today().year) in ChatTemplate(tokenizer).render([user("a")])
