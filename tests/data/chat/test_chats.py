import datetime
import gzip
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxmuon.data import ChatRules, ChatTemplate, find_chat_files, load_tokenizer, open_chats, stream_decoded
from jaxmuon.data.chat import chats
from jaxmuon.data.chat import masks as chat_masks
from jaxmuon.data.files import documents
from jaxmuon.data.files.documents import TextChunk
from jaxmuon.data.text import prepare

HERE = Path(__file__).parents[2] / "fixtures"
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
    def open_them(tokenizer, *records, **rules):
        path = tmp_path / "chats.jsonl"
        records = [{"messages": record} if isinstance(record, list) else record for record in records]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return open_chats({path: "json"}, tokenizer, tmp_path / "cache", ChatRules(**rules))

    return open_them


def shown(source, tokenizer):
    """The text of each sequence, with «» round what is trained."""
    texts = []
    for n, length in enumerate(source.catalog.lengths.tolist()):
        ids, trained = source.read(n, length)
        runs = np.split(ids, np.flatnonzero(np.diff(trained)) + 1)
        pieces = ["".join(stream_decoded(tokenizer, [], run.tolist())) for run in runs]
        texts.append("".join(f"«{piece}»" if (k + trained[0]) % 2 else piece for k, piece in enumerate(pieces)))
    return texts


def assert_recorded(source, cases):
    assert source.catalog.lengths.tolist() == [len(case["tokens"]) for case in cases]
    for n, case in enumerate(cases):
        ids, trained = source.read(n, len(case["tokens"]))
        assert ids.tolist() == case["tokens"]
        assert np.flatnonzero(trained).tolist() == [k for span in case["trained"] for k in range(*span)]


@pytest.mark.parametrize("name", ["byte_level", "prefixed"])
@pytest.mark.parametrize("longest_whole", [2**20, 10])
def test_tokens_and_masks_are_those_of_transformers(tokenizer_with, open_records, monkeypatch, name, longest_whole):
    monkeypatch.setattr(chat_masks, "_LONGEST_WHOLE", longest_whole)
    monkeypatch.setattr(documents, "CHUNK_SIZE", 100)
    monkeypatch.setattr(prepare, "_BATCH_SIZE", 300)  # A chat then spans several batches.
    tokenizer, cases = tokenizer_with(EVERYTHING, name), [case for case in CASES if case["tokenizer"] == name]
    assert_recorded(open_records(tokenizer, *cases, ignored_fields=["trained"]), cases)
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
    assert_recorded(open_chats(find_chat_files([str(path)]).files, tokenizer_with(EVERYTHING), tmp_path), cases)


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
    "a role is unusual": (
        PLAIN,
        [*TWO_TURNS[:3], {"role": "critic", "content": "d"}],
        ["<user>a<end>\n<assistant>«b<end>\n»"],
        "the roles of 1 include an unusual one",
    ),
    "a weight of 0": (
        PLAIN,
        [user("a"), assistant("b", weight=0), assistant("d", weight=1)],
        ["<user>a<end>\n<assistant>b<end>\n<assistant>«d<end>\n»"],
        "which are masked",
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
        ["<user>a<end><assistant>«f{}<end>»"],
        "",
    ),
    "plain text has no template": (None, {"prompt": "a", "completion": " b"}, ["a« b<end>»"], "used no template for 1"),
    "nor a second end": (None, {"prompt": "a", "completion": " b<end>"}, ["a« b<end>»"], "used no template for 1"),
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
        (PLAIN, {"question": "a", "answer": "b"}, "has no 'messages'"),
        (PLAIN, [{"speaker": "human", "content": "a"}], "message 1 has no 'role'"),
        (PLAIN, [user("a"), {"role": "assitant", "content": "b"}], "message 2 has the role 'assitant'"),
        (PLAIN, [user("a", train=True), assistant("b")], "asks to train a turn that is not the assistant's"),
        (PLAIN, [user("a"), assistant("b", weight=1, training=False)], "masks that disagree"),
        (PLAIN, [user("a"), assistant("b", train_detail=[{}])], r"'train_detail'.*ignored_fields=\[train_detail\]"),
        (PLAIN, {"messages": TWO_TURNS, "label": False}, "'label', which looks as if it changes what is trained"),
        (PLAIN, [user("a"), assistant("b", lossMask=0)], "'lossMask', which looks as if"),
        (PLAIN, [user("a"), assistant("b", exclude=True)], "'exclude', which looks as if"),
        (PLAIN, {"instruction": "a", "context": "b", "output": "c"}, "'context', which would be left out"),
        (PLAIN, {"messages": TWO_TURNS, "chat_template_kwargs": {"unread": 1}}, "unread"),
        (PLAIN, {"messages": TWO_TURNS[:3], "output": "d"}, "has its last reply in 'output'"),
        (PLAIN, {"messages": TWO_TURNS[:3], "chosen": "d"}, "has its last reply in 'chosen'"),
        (PLAIN, {"messages": [{"role": "system", "content": "a"}], "system": "b"}, "and another in its first message"),
        (PLAIN, {"messages": TWO_TURNS, "chat_template_kwargs": {"messages": []}}, "must be an object without"),
        (PLAIN, {"messages": TWO_TURNS, "tools": [{"name": "f"}]}, "no place for the chat's 'tools'"),
        (PLAIN, [user("a"), assistant("b", thinking="c")], "no place for the reasoning of message 2"),
        (PLAIN, {"prompt": "a", "completion": "b", "system": "c"}, "pass through no template"),
        (PLAIN + "{{ 'x' * 10**10 if messages[3] }}", TWO_TURNS, "passes its limit of memory"),
        (PLAIN + "{{ 'x' * 10**7 if messages[3] }}", TWO_TURNS, "or of text that it may write"),
        pytest.param(
            PLAIN + "{% for _ in range(99999) if messages[3] %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
            TWO_TURNS,
            "passes its limit of time",
            marks=pytest.mark.slow,
        ),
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


SYSTEM = {"role": "system", "content": "S"}
MASKED = [user("a"), assistant("b", weight=0), *TWO_TURNS[2:]]
SPOKEN = [{"from": "human" if n % 2 == 0 else "gpt", "value": text} for n, text in enumerate("abcd")]
CALL = {"name": "f", "arguments": {"x": 1}}
FORMS = {
    "sharegpt": ({"conversations": SPOKEN, "label": "maths", "images": []}, TWO_TURNS),
    "sharegpt with a call": (
        {"conversations": [SPOKEN[0], {"from": "function_call", "value": json.dumps(CALL)}]},
        [user("a"), assistant("", tool_calls=[{"type": "function", "function": CALL}])],
    ),
    "alpaca": ({"instruction": "a", "input": "", "output": "b", "text": "?"}, TWO_TURNS[:2]),
    "alpaca with more": (
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "e", "output": "d"},
        [SYSTEM, *TWO_TURNS[:2], user("c\n\ne"), assistant("d")],
    ),
    "prompt and completion": ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, MASKED),
    "a prompt beside messages": ({"prompt": "a", "messages": TWO_TURNS}, TWO_TURNS),
    "a system prompt twice": ({"system": "S", "messages": [SYSTEM, *TWO_TURNS]}, [SYSTEM, *TWO_TURNS]),
    "arguments": ({"messages": TWO_TURNS, "chat_template_kwargs": {"lead": "S"}}, [SYSTEM, *TWO_TURNS]),
    **{
        name: ({"messages": [user("a"), assistant("b", **{name: False}), *TWO_TURNS[2:]]}, MASKED)
        for name in ("training", "train", "loss_mask")
    },
}
LEADING = "{% if lead %}<system>{{ lead }}<end>{% endif %}" + template("{{ m.content }}{{ m.tool_calls }}<end>")


@pytest.mark.parametrize(("record", "plain"), FORMS.values(), ids=FORMS)
def test_a_chat_as_people_store_it(tokenizer_with, open_records, tmp_path, record, plain):
    tokenizer = tokenizer_with(LEADING)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    from_table = open_chats({tmp_path / "a.parquet": "parquet"}, tokenizer, tmp_path)
    assert open_records(tokenizer, record).digest == from_table.digest == open_records(tokenizer, plain).digest


def test_a_prompt_is_not_trained_though_weights_are_ignored(tokenizer_with, open_records):
    tokenizer = tokenizer_with(PLAIN)
    record = {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}
    assert open_records(tokenizer, record, ignored_fields=["weight"]).digest == open_records(tokenizer, record).digest


def test_a_records_arguments_win_over_the_runs_and_ignored_fields_are_not_read(tokenizer_with, open_records):
    tokenizer = tokenizer_with(LEADING)
    own = {"messages": TWO_TURNS, "chat_template_kwargs": {"lead": "own"}, "weight": 2, "tools": [CALL]}
    opened = open_records(
        tokenizer, TWO_TURNS, own, template_kwargs={"lead": "run"}, ignored_fields=["weight", "tools"]
    )
    assert [text[:11] for text in shown(opened, tokenizer)] == ["<system>run", "<system>own"]


@pytest.mark.parametrize(
    ("source", "is_linear"),
    [
        *((MASKS[name][0], True) for name in ("plain", "thinking is switched off", "the next role ends a turn")),
        (template("{{ loop.index }}{{ m.content }}<end>"), False),
        (DROPS_EARLIER_REASONING, False),
    ],
)
def test_a_long_chat_takes_linear_work_where_it_can(tokenizer_with, open_records, monkeypatch, source, is_linear):
    tokenizer, rendered, render = tokenizer_with(source, **ROLE_TOKENS), [], ChatTemplate.render_prefixes
    turns = [(user(f"q{n}"), assistant(f"<think>x</think>a{n}", weight=int(n % 5 > 0))) for n in range(41)]
    chat = [SYSTEM, *(message for turn in turns for message in turn)]
    monkeypatch.setattr(ChatTemplate, "render_prefixes", lambda *x: rendered.extend(dict(x[-1])) or render(*x))
    opened = open_records(tokenizer, chat)
    assert (sum(rendered) < 12 * len(chat)) == is_linear
    monkeypatch.setattr("jaxmuon.data.chat.turns._FEW_REPLIES", 99)
    turn_by_turn = open_records(tokenizer, chat, ignored_fields=["so that it is not cached"])
    assert (opened.digest, opened.notes) == (turn_by_turn.digest, turn_by_turn.notes)


def test_a_key_given_twice_is_refused(tokenizer_with, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"messages": [{"role": "user", "content": "a", "role": "assistant"}]}')
    with pytest.raises(ValueError, match=r"line 1.*'role' twice"):
        open_chats({path: "json"}, tokenizer_with(PLAIN), tmp_path)


def test_a_source_that_cannot_be_trained_is_refused(tokenizer_with, open_records):
    with pytest.raises(ValueError, match=r"No chat in .*chats\.jsonl has an assistant turn"):
        open_records(tokenizer_with(PLAIN), [user("a")])
    with pytest.raises(ValueError, match=r"has thinking, which the chat template does not read. It reads: think"):
        open_records(tokenizer_with(PLAIN + "{{ think }}"), TWO_TURNS, template_kwargs={"thinking": True})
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
        return [ChatTemplate(tokenizer).render([user("a")], {"tools": tools}) for tools in (None, [{}])]

    listed = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    assert texts(tokenizer_with(listed)) == ["D", "T"]
    assert texts(tokenizer_with(listed, files={"chat_template.jinja": "F"})) == ["F", "F"]
    files = {"chat_template.jinja": "F", "additional_chat_templates/tool_use.jinja": "G"}
    assert texts(tokenizer_with(None, files=files)) == ["F", "G"]
    with pytest.raises(ValueError, match=r"no default chat template.*data\.tokenizer"):
        ChatTemplate(load_tokenizer("bytes"))
    with pytest.raises(ValueError, match="mistake in line 2"):
        ChatTemplate(tokenizer_with("\n{% if %}"))


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2TokenizerFast"])
def test_a_class_of_transformers_splits_chats_and_text_its_own_way(tokenizer_with, name):
    spec = json.loads((HERE / "tokenizers/byte_level/tokenizer.json").read_bytes())
    letters = {"type": "Split", "pattern": {"String": "h"}, "behavior": "Isolated", "invert": False}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [letters, spec["pre_tokenizer"]]}
    tokenizer = tokenizer_with(" the", files={"tokenizer.json": json.dumps(spec)}, tokenizer_class=name)
    assert len(ChatTemplate(tokenizer).prompt([user("a")])) == 1
    assert len(tokenizer.encode([TextChunk("", " the", is_last=True)])[0]) == 1
    assert len(load_tokenizer(tokenizer.name, classes=[]).encode([TextChunk("", " the", is_last=True)])[0]) > 1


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
    assert len({source.digest for source in sources}) == 3
    ids, trained = sources[0].read(0, sources[0].catalog.tokens)
    np.testing.assert_array_equal(sources[0].token_counts(512), np.bincount(ids[trained], minlength=512))


def test_the_cache_is_used_only_when_whole(tokenizer_with, open_records, tmp_path, monkeypatch):
    tokenizer = tokenizer_with(PLAIN)
    first = open_records(tokenizer, TWO_TURNS, [user("a")])
    files = [path for path in (tmp_path / "cache").iterdir() if path.stem in first.stems]
    assert len(files) == 4
    assert open_records(tokenizer_with(PLAIN + "{# #}"), TWO_TURNS, [user("a")]).stems.isdisjoint(first.stems)
    for path in files:
        path.unlink()
        assert open_records(tokenizer, TWO_TURNS, [user("a")]).digest == first.digest
    monkeypatch.setattr(chats, "write_chats", None)
    assert open_records(tokenizer, TWO_TURNS, [user("a")]).notes == first.notes


def test_a_template_prints_the_date_that_it_is_given(tokenizer_with, open_records, monkeypatch):
    tokenizer = tokenizer_with("{{ strftime_now('%d %Y') }}" + PLAIN)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(24 * 3600))
    first = open_records(tokenizer, TWO_TURNS)
    assert shown(first, tokenizer)[0].startswith("02 1970<user>")
    assert "1970-01-02" in first.notes
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    assert shown(open_records(tokenizer, TWO_TURNS), tokenizer)[0].startswith(f"{datetime.date.today():%d %Y}")
    assert str(datetime.date.today().year) in ChatTemplate(tokenizer).render([user("a")])
