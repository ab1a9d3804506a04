"""Instruction tuning from the command line, and `eval` against the plain model on each chat or text alone."""

import json
import shutil

import numpy as np
import optax
import pytest
from flax import nnx
from runs import DATA, assert_same_course, read_metrics, saved_with_noise

from jaxmuon.cli import main
from jaxmuon.data.tokenizers.tokenizer import ByteTokenizer
from jaxmuon.models import generate, load_pretrained
from jaxmuon.training.config.files import load_config

END = 256
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
CHATS = [
    ["hi", "yo"],
    ["a longer one", "[ok]", "and?", "no"],
    ["q", "a long reply"],
    ["x" * 40, "too long"],
    ["b", "c"],
]


def write_chats(path, chats):
    roles = "user", "assistant"
    records = [{"messages": [{"role": roles[n % 2], "content": x} for n, x in enumerate(chat)]} for chat in chats]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model that names no stop token, whose tokens are bytes and `<end>`."""
    folder = tmp_path_factory.mktemp("base")
    sizes = "model_type=llama", "vocab_size=264", "hidden_size=32", "num_hidden_layers=2"
    saved_with_noise(load_config("glm5-tiny", [f"model.{size}" for size in sizes]), folder)
    for name, content in ByteTokenizer().files.items():
        (folder / name).write_bytes(content)
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": END}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def mean_loss(folder, sequences):
    """Over the trained tokens of sequences that each have a row, where padding comes after all of them."""
    ids, is_trained = np.zeros((2, len(sequences), 48), int)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], is_trained[row, : len(sequence)] = zip(*sequence, strict=True)
    logits = nnx.jit(lambda model: model(ids[:, :-1]))(load_pretrained(folder))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
    return np.average(losses, weights=is_trained[:, 1:]), is_trained[:, 1:].sum()


def scored(capsys, *arguments):
    main(["eval", *map(str, arguments), "--json"])
    captured = capsys.readouterr()
    return json.loads(captured.out), captured.err


@pytest.mark.parametrize(
    "layout", ["batch.size=1", pytest.param("mesh.stage=2 mesh.data=2 mesh.tensor=2", marks=pytest.mark.slow)]
)
def test_eval_scores_the_replies_of_packed_chats(base, tmp_path, capsys, layout):
    def tokens(chat):
        for n, text in enumerate(chat):
            yield from ((byte, False) for byte in (b"u:", b"a:")[n % 2])
            yield from ((token, n % 2) for token in (*text.encode(), END))

    path, layout = write_chats(tmp_path / "chats.jsonl", CHATS), [*layout.split(), "data.max_dropped_fraction=0.3"]
    score, notes = scored(capsys, base, f"data.path={path}", "data.format=chat", "data.seq_len=36", *layout)
    loss, count = mean_loss(base, [list(tokens(chat)) for chat in CHATS if chat[1] != "too long"])
    assert (score["loss"], score["tokens"], score["too_long"]) == (pytest.approx(loss, rel=1e-5), count, 1)
    assert "4 chats packed in 2 rows" in notes
    assert "1 of the 5 chats" in notes


def test_eval_scores_a_text_to_its_last_token(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(text := b"Forty-five bytes, which fill no row of twenty")
    score, _ = scored(capsys, DATA / "llama", f"data.path={tmp_path}/a.txt", "data.seq_len=20", "batch.size=2")
    loss, count = mean_loss(DATA / "llama", [[(byte, True) for byte in text[n : n + 21]] for n in (0, 20, 40)])
    assert (score["loss"], score["tokens"], count) == (pytest.approx(loss, rel=1e-5), 44, 44)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "data.path is not set"),
        ("data.path={} steps=3", "steps is not a setting of eval"),
        ("data.path={} --step 3", "is not a run's folder"),
        ("data.path={} data.format=chat data.seq_len=4", "no chat .* fits in data.seq_len = 4.* Set it to 53"),
        (f"data.path={DATA}/README.md data.seq_len=4096", "the model has 2048 positions.*--past-max-positions"),
        ("data.path={} batch.size=0", "batch.size is 0"),
    ],
)
def test_eval_refuses_mistakes_before_anything_compiles(base, tmp_path, arguments, message, no_compiling):
    with pytest.raises(SystemExit, match=message):
        main(["eval", str(base), *arguments.format(write_chats(tmp_path / "chats.jsonl", CHATS)).split()])


@pytest.mark.slow
def test_a_branch_on_a_later_day_goes_on_with_its_parents_chats(base, tmp_path, monkeypatch):
    """Its config names the pretrained model, and not the tokenizer that its parent was given."""
    dated = shutil.copytree(base, tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    path = write_chats(tmp_path / "chats.jsonl", [[f"{n}?", f"{n}!"] for n in range(64)])
    command = ["train", "smollm2-chat", f"model.pretrained={base}", f"data.path={path}", "data.seq_len=32", "steps=4"]
    command.append("checkpoint.keep_every=1")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    main([*command, f"data.tokenizer={dated}", f"output_dir={tmp_path}/a"])
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    main([*command, f"init_from={tmp_path}/a/checkpoints/2", f"output_dir={tmp_path}/b"])
    assert_same_course(read_metrics(tmp_path / "b")[:2], read_metrics(tmp_path / "a")[2:])
    main([*command, f"init_from={tmp_path}/b/checkpoints/3", f"output_dir={tmp_path}/c"])
    assert_same_course(read_metrics(tmp_path / "c")[:1], read_metrics(tmp_path / "b")[3:])


@pytest.mark.slow
def test_tuning_teaches_a_format_that_the_export_follows_and_stops_after(base, tmp_path, capsys):
    path = write_chats(tmp_path / "chats.jsonl", [[f"{n}?", "[yes]"] for n in range(64)])
    run, sizes = tmp_path / "run", ["data.seq_len=32", "batch.size=4", "optimizer.learning_rate=2e-2", "epochs=6"]
    main(["train", "smollm2-chat", f"model.pretrained={base}", f"data.path={path}", f"output_dir={run}", *sizes])
    lines = read_metrics(run)
    assert lines[-1]["eval_loss"] < 0.1 * lines[0]["initial_eval_loss"]
    assert lines[-1]["eval_tokens"] == 3 * 6
    main(["export", str(run), str(tmp_path / "export")])
    capsys.readouterr()
    for model in (run, tmp_path / "export"):
        main(["generate", str(model), "--chat", "--prompt", "77?"])
        assert capsys.readouterr().out == "[yes]\n"
    prompt = [*b"u:77?", END, *b"a:"]
    assert generate(load_pretrained(tmp_path / "export"), [prompt]).tolist() == [[*prompt, *b"[yes]", END]]
