"""`jaxmuon generate`, and the way from tokens to text."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxmuon.cli import main
from jaxmuon.data import ByteTokenizer, load_tokenizer, stream_decoded
from jaxmuon.data.tokenizers.decoding import encode_prompt
from jaxmuon.models import load_pretrained
from jaxmuon.models.generation import stopping_of
from jaxmuon.training import export

END = {"id": 255, "content": "<end>", "special": True}
END |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def with_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def folder(data_dir, tmp_path):
    return with_files(shutil.copytree(data_dir / "llama", tmp_path / "model"), ByteTokenizer().files)


@pytest.fixture
def run(data_dir, tmp_path):
    folder = shutil.copytree(data_dir / "run-v2", tmp_path / "run")
    with_files(folder / "tokenizer", ByteTokenizer().files)
    return folder


@pytest.fixture
def command(capsys):
    def run(model, *flags, prompt="12"):
        capsys.readouterr()
        main(["generate", str(model), "--prompt", prompt, *flags])
        return capsys.readouterr()

    return run


@pytest.fixture
def scripted(monkeypatch):
    """Has any model write these tokens, and returns the sequences that it is given."""

    def script(tokens):
        logits, seen = iter(np.eye(256, dtype=np.float32)[tokens, None]), []

        def next_logits(self, sequences):
            seen.append(sequences[0].tolist())
            return next(logits)

        monkeypatch.setattr("jaxmuon.models.generation.cached.CachedDecoder.__call__", next_logits)
        return seen

    return script


def like_llama_2(folder):
    """Its spaces are marks, of which the decoder drops the first, and it falls back on bytes."""
    spec = json.loads(ByteTokenizer().files["tokenizer.json"])
    spec["model"]["vocab"] |= {letter: 256 + n for n, letter in enumerate("▁Thecand")}
    spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spec["decoder"]["decoders"] = [spaces, *spec["decoder"]["decoders"], strip]
    return with_files(folder, {"tokenizer.json": json.dumps(spec).encode()})


@pytest.mark.parametrize("name", ["bytes", "byte_level", "llama_2"])
def test_streamed_text_has_its_spaces_and_only_whole_characters(name, data_dir, tmp_path):
    paths = {"byte_level": data_dir / "tokenizers" / "byte_level", "llama_2": like_llama_2(tmp_path)}
    tokenizer = load_tokenizer(str(paths.get(name, name)))
    prompt, text = "The", " café  is 猫 and 🙂, the end"
    start, whole = encode_prompt(tokenizer, prompt), encode_prompt(tokenizer, prompt + text)
    new = whole[len(start) :]
    assert "".join(stream_decoded(tokenizer, start, [tokenizer.size + 3, *new])) == text
    for count in range(len(new)):
        assert text.startswith("".join(stream_decoded(tokenizer, start, new[:count])))
    assert next(stream_decoded(tokenizer, start, remaining := iter(new)))
    assert len(list(remaining)) == len(new) - 1


def test_an_invalid_byte_spoils_no_other():
    assert "".join(stream_decoded(ByteTokenizer(), [65], b"a\xffb\xc3\xa9")) == "a\ufffdbé"


def test_it_prints_the_continuation_without_the_stop_token(folder, command, scripted):
    seen = scripted([*b" ok", 2])
    assert command(folder, "--max-tokens", "4") == (" ok\n", "")
    assert seen[0] == [*b"12"]


def test_a_cut_is_told_on_stderr(folder, command, scripted):
    scripted([*b"abc"])
    out, err = command(folder, "--max-tokens", "2")
    assert (out, err.strip()) == ("ab\n", "[Cut off by --max-tokens 2.]")


def test_it_stops_when_nobody_reads_and_prints_under_any_locale(folder, scripted):
    reading, writing = os.pipe()
    with open(writing, "w", encoding="ascii") as pipe, contextlib.redirect_stdout(pipe):
        scripted([*"é".encode(), 2])
        main(["generate", str(folder), "--prompt", "\udcc3\udca9"])
        assert os.read(reading, 99) == b"\\xe9\n"
        os.close(reading)
        seen = scripted([*b"abcd", 2])
        main(["generate", str(folder), "--prompt", "1"])
    assert len(seen) == 1


@pytest.mark.slow
def test_ctrl_c_ends_it_while_it_cannot_be_interrupted(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stuck = "lambda *_: (print(flush=True), hashlib.pbkdf2_hmac('sha256', b'', b'', 10**9))"
    code = f"import hashlib, jaxmuon.cli as cli, jaxmuon.commands.generate as g; g._write_continuation = {stuck}; "
    code += "cli.main()"
    with subprocess.Popen(
        [sys.executable, "-c", code, "generate", "a", "--prompt", "b"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 130


def test_a_prompt_has_the_start_tokens_and_no_end(data_dir):
    tokenizer = load_tokenizer(str(data_dir / "tokenizers" / "prefixed"))
    assert tokenizer.start
    assert tokenizer.end
    assert encode_prompt(tokenizer, "") == list(tokenizer.start)


@pytest.fixture
def chat_files():
    spec = json.loads(ByteTokenizer().files["tokenizer.json"])
    spec["model"] |= {"vocab": {chr(n): n for n in range(255)} | {"<end>": 255}, "byte_fallback": False}
    return {
        "tokenizer.json": json.dumps(spec | {"added_tokens": [END]}).encode(),
        "tokenizer_config.json": json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}).encode(),
    }


def test_a_chat_is_rendered_and_stops_at_the_end_of_the_turn(folder, chat_files, command, scripted):
    seen = scripted([*b"3", 255])
    assert command(with_files(folder, chat_files), "--chat") == ("3\n", "")
    assert seen[0] == [*b"u:12a:"]


def test_a_run_stops_where_its_export_would(run, chat_files, command, scripted):
    with_files(run / "tokenizer", chat_files)
    scripted([*b"34", 255])
    assert command(run) == ("34\n", "")
    with_files(run / "pretrained-files", {"generation_config.json": b'{"eos_token_id": [52]}'})
    scripted([*b"34", 255])
    assert command(run / "checkpoints" / "2") == ("3\n", "")


@pytest.mark.slow
def test_a_run_writes_the_greedy_choices_of_its_export(run, tmp_path, command):
    export(run, tmp_path / "export")
    model, tokens = load_pretrained(tmp_path / "export"), np.zeros((1, 8), np.int32)
    tokens[0, :2], forward = [*b"12"], jax.jit(lambda model, tokens: model(tokens))
    for length in range(2, 8):
        tokens[0, length] = np.argmax(np.asarray(forward(model, tokens))[0, length - 1])
    expected = "".join(stream_decoded(ByteTokenizer(), [*b"12"], tokens[0, 2:].tolist()))
    assert command(run, "--max-tokens", "6").out == f"{expected}\n"
    sampled = [command(run, "--max-tokens", "6", "--temperature", "1", "--seed", seed).out for seed in "112"]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat"], "template"),
        (["--prompt", ""], "--prompt has no tokens"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--top-p", "0"], "top_p is 0"),
        (["--max-tokens", "99"], "has 24 positions"),
        (["--seed", "-1"], "--seed is -1"),
        (["--step", "1"], "not a run's folder"),
    ],
)
def test_mistakes_are_named(flags, message, folder, command):
    with pytest.raises(SystemExit, match=message):
        command(folder, *flags)


@pytest.mark.parametrize("name", ["llama", "run-v2"])
def test_a_missing_tokenizer_is_named(name, data_dir, command):
    with pytest.raises(SystemExit, match=r"needs a tokenizer|has no tokenizer"):
        command(data_dir / name)


@pytest.fixture
def from_file(tmp_path, capsys):
    def run(model, name, content, *flags):
        (tmp_path / name).write_bytes(content)
        capsys.readouterr()
        main(["generate", str(model), "--prompts", str(tmp_path / name), "--max-tokens", "3", *flags])
        return capsys.readouterr().out

    return run


def test_each_prompt_of_a_file_goes_on_as_it_would_alone(folder, command, from_file):
    prompts = ["a", "the longest of all", "é 12", "bcd", "0"]
    alone = [command(folder, "--max-tokens", "3", prompt=prompt).out.removesuffix("\n") for prompt in prompts]
    assert len(set(alone)) > 2
    as_saved_on_windows = "\ufeff" + "\r\n".join(prompts) + "\r\n\r\n"
    lines = from_file(folder, "a.txt", as_saved_on_windows.encode(), "--json", "batch.size=3").splitlines()
    assert [(x["prompt"], x["completion"]) for x in map(json.loads, lines)] == list(zip(prompts, alone, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek_v32", "qwen3_moe"])
def test_a_mesh_writes_what_one_device_does(case, data_dir, tmp_path, from_file, monkeypatch):
    folder = with_files(shutil.copytree(data_dir / "families" / case, tmp_path / "model"), ByteTokenizer().files)
    expected = from_file(folder, "a.txt", b"12\n3 + 45\n")
    loaded = []
    monkeypatch.setattr("jaxmuon.inference.text_model.stopping_of", lambda x: loaded.append(x) or stopping_of(x))
    assert from_file(folder, "a.txt", b"12\n3 + 45\n", "mesh={stage: 2, data: 2, tensor: 2}") == expected
    first, last = (block.self_attn.o_proj.kernel[...] for block in loaded[0].layers)
    assert first.devices().isdisjoint(last.devices())
    assert first.addressable_shards[0].data.size == first.size // 2


def test_a_file_of_chats_gives_the_template_its_arguments(folder, chat_files, from_file, scripted):
    with_files(folder, chat_files | {"chat_template.jinja": b"{{ '?' if think else '!' }}" + TEMPLATE.encode()})
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    records = ["plain", {"messages": messages}, {"prompt": "p", "chat_template_kwargs": {"think": False}}]
    seen = scripted([10, 255] * 3)
    content = "\n".join(map(json.dumps, records)).encode()
    out = from_file(folder, "a.jsonl", content, "--chat", "batch.size=1", "data.chat_template_kwargs.think=true")
    assert [bytes(tokens) for tokens in seen[::2]] == [b"?u:plaina:", b"?s:su:qa:", b"!u:pa:"]
    assert out == "\\n\n" * 3


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"\n", "", "has no prompts"),
        ("a.txt", b"a\n\xff", "", "line 2"),
        ("a.txt", b'{"prompt": "a"}', "", r"Name the file \*.jsonl"),
        ("a.txt", b"a\n" + b"b" * 30, "", "line 2: The model has 24 positions"),
        ("a.jsonl", b'"a"\n{"question": "a"}', "", "line 2 must be a string"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "content": "a"}]}', "", "nothing to answer"),
        ("a.csv", b"prompt\na", "", "must be a text file"),
        ("a.txt", b"a", "steps=3", "steps is not a setting of this command"),
        ("a.txt", b"a", "dtype=float8", "dtype is 'float8'"),
        ("a.txt", b"a", "mesh.stage=8", "only 4 layers"),
        ("a.txt", b"a", "data.chat_template_kwargs.a=1", "Add --chat"),
        ("a.txt", b"a", "--chat data.chat_template_kwargs.a=1", "which the chat template does not read"),
    ],
)
def test_mistakes_in_a_file_or_a_setting_are_named(folder, chat_files, from_file, name, content, flags, message):
    with pytest.raises(SystemExit, match=message):
        from_file(with_files(folder, chat_files), name, content, *flags.split())
