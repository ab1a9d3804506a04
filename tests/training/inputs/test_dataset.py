"""A run's data: what it is refused, and that it resumes with the same samples, whatever has changed around it."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from phases import SMALL, Phase, as_parent, dataset, manifest_of, write_records
from runs import DATA

from jaxmuon.cli import main
from jaxmuon.data.files import stamps
from jaxmuon.data.text import cache as text_cache
from jaxmuon.data.text import pairs
from jaxmuon.models.families.glm5 import Glm5Config
from jaxmuon.training.config.files import load_config, stored_config
from jaxmuon.training.run_folder import RunFolder

FILES = {
    "set/README.md": "A card",
    "set/more.csv": "text\nSkipped in a folder\n",
    "set/test.jsonl": '{"body": "The <turn> test"}',
    "set/train.jsonl": '{"body": "Each step moves it"}',
    "named.csv": "id,body\n1,Read as text\n",
    "added/added_tokens.json": '{"<turn>": 400}',
    "added/config.json": '{"eos_token_id": 0}',
}
BODY = "data.seq_len=2", "data.text_key=body"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"
STORED = {run["name"]: run for run in map(json.loads, (DATA / "sources-v2.jsonl").read_text().splitlines())}


def chat(n):
    turns = [f"Say {n}", "x" * (n % 7), "More", "y" * (n % 5) * 9][: 2 + n % 2 * 2]
    return [{"role": ("user", "assistant")[k % 2], "content": text} for k, text in enumerate(turns)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    shutil.copy(DATA / "tokenizers" / "byte_level" / "tokenizer.json", "added")
    shutil.copytree(DATA / "tokenizers" / "byte_level", "tokenizer")
    Path("tokenizer/chat_template.jinja").write_text(TEMPLATE)
    sentences = [{"text": text} for text in (DATA / "layouts.txt").read_text().split(".")]
    write_records("a.jsonl", sentences[:14])
    write_records("b.jsonl", sentences[14:])
    unread = [{"system": "Unread", "messages": [turn | {"training": False} for turn in chat(n)]} for n in range(60)]
    write_records("chats.jsonl", unread)


def config_with(*overrides):
    return load_config("glm5-tiny", [*SMALL.split(), *overrides])


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x, "<f8").tobytes() for x in jax.tree.leaves(arrays))).hexdigest()[:16]


def batches_digest(data, steps=range(40)):
    batches = data.batches(lambda _: slice(None))
    return digest([batches[step] for step in steps])


def held_out_digest(data):
    return digest([source.read_packed(n) for source in data.held_out for n in range(len(source))])


def stored_run(name):
    settings = [setting for setting in STORED[name]["settings"] if not setting.startswith("init_from")]
    settings += ["data.tokenizer=tokenizer", "data.held_out=0.2"]
    return settings, manifest_of(config_with(*settings), STORED[name]["data"], STORED[name]["origin"])


@pytest.mark.parametrize("name", STORED)
def test_a_run_of_version_2_keeps_its_batches_and_its_held_out_samples(name):
    _, manifest = stored_run(name)
    for _ in range(2):  # The second time, from a checkpoint that this version wrote.
        data = dataset(stored_config(manifest.config), RunFolder("run"), manifest)
        assert (batches_digest(data), held_out_digest(data)) == (STORED[name]["batches"], STORED[name]["held_out"])
        manifest = manifest_of(stored_config(manifest.config), data.after(3), manifest.origin)


def test_a_branch_of_version_2_goes_on_and_knows_what_its_parent_trained_on():
    settings, manifest = stored_run("text")
    resumed, parent = (
        dataset(stored_config(manifest.config), RunFolder("run"), manifest),
        as_parent(RunFolder("run"), manifest, 3),
    )
    branch = Phase(*settings, name="branch", parent=parent).data
    assert batches_digest(branch, range(30)) == batches_digest(resumed, range(3, 33))
    assert held_out_digest(branch) == STORED["text"]["held_out"]
    with pytest.raises(ValueError, match="an earlier one trains on"):
        Phase(*settings, "data.path=a.jsonl", "eval.data.b=b.jsonl", name="other", parent=parent)


def test_a_parent_of_version_2_is_known_by_its_cache_once_its_files_have_changed():
    settings, manifest = stored_run("text")
    dataset(stored_config(manifest.config), RunFolder("run"), manifest)
    Path("b.jsonl").rename("moved.jsonl")
    parent = as_parent(RunFolder("run"), manifest, 3)
    with pytest.raises(ValueError, match="an earlier one trains on"):
        Phase(*settings, "data.path=a.jsonl", "eval.data.b=moved.jsonl", name="branch", parent=parent)


def test_a_parent_whose_documents_are_lost_lets_no_descendant_score_unless_the_user_vouches():
    settings, manifest = stored_run("text")
    Path("b.jsonl").unlink()
    write_records("a.jsonl", [{"text": f"Another text, number {n}"} for n in range(20)])
    parent = as_parent(RunFolder("run"), manifest, 3)
    with pytest.raises(ValueError, match=r"may have been trained on.*data\.assume_unseen=true"):
        Phase(*settings, "data.path=a.jsonl", name="branch", parent=parent)
    unscored = Phase(*settings, "data.path=a.jsonl", "data.held_out=0", name="branch", parent=parent)
    with pytest.raises(ValueError, match="or one before it"):
        unscored.branch(*settings, "data.path=a.jsonl")
    vouched = Phase(*settings, "data.path=a.jsonl", "data.assume_unseen=true", name="vouched", parent=parent)
    assert len(vouched.data.held_out[0])


def test_packed_chats_do_not_go_on_in_a_model_that_may_mix_them(monkeypatch):
    _, manifest = stored_run("chat")
    monkeypatch.setattr(Glm5Config, "keeps_documents_apart", False)
    with pytest.raises(ValueError, match=r"has several chats in a row.*keeps_documents_apart = True"):
        dataset(stored_config(manifest.config), RunFolder("run"), manifest)


def test_the_damaged_cache_of_a_run_of_version_2_is_made_again():
    _, manifest = stored_run("text")
    dataset(stored_config(manifest.config), RunFolder("run"), manifest)
    for tokens in Path("run/cache/tokens").glob("*.bin"):
        tokens.with_suffix(".jaxmuon").unlink()  # That version had none.
        tokens.write_bytes(bytes(4) + tokens.read_bytes()[4:])
    data = dataset(stored_config(manifest.config), RunFolder("run"), manifest)
    assert batches_digest(data) == STORED["text"]["batches"]


def test_a_stored_run_scores_no_copy_of_what_it_trains_on():
    write_records("twice.jsonl", [{"text": text} for text in ["one two ", "three 4 ", "five six", "one two "]])
    config = config_with("data.path=twice.jsonl", "data.seq_len=4", "data.held_out=0.5")
    (source,) = dataset(config, RunFolder("new"))._opened
    stored = manifest_of(config, [{"sha256": source.tokens.sampled_digest(), "share": 1.0, "reader": 2}])
    data = dataset(config, RunFolder("run"), stored)
    (training,), (held_out,) = data.training, data.held_out
    assert (len(training), bytes(held_out.tokens.read(0, len(held_out.tokens)).tolist())) == (3, b"e 4 five six")


def test_a_run_of_the_first_release_keeps_its_tokens():
    """The digest and the cached pair's name are what version 0.1.0 gave."""
    config = config_with(*BODY, "data.path=[set, named.csv]", "data.tokenizer=added")
    sources = [{"sha256": "65dddc9ef2a12e8a1e2e0f421d0e32d31083bbbdde0bed28c75a8213ee71f17a", "share": 1.0}]
    for _ in range(2):  # The second time, from a checkpoint that this version wrote.
        sources = dataset(config, RunFolder("run"), manifest_of(config, sources)).after(1)
        assert Path("run/cache/tokens/66469fce9f35b80cbe89e93bd6da8299.idx").exists()
    with pytest.raises(ValueError, match="has the splits"):
        dataset(config, RunFolder("run"))


def test_an_edit_on_the_hub_does_not_change_a_resumed_run_and_one_to_its_copy_is_refused(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "added")
    settings = *BODY, "data.path=set/test.jsonl", "data.tokenizer=some/model"
    begun = Phase(*settings)
    shutil.rmtree(begun.folder.tokens)
    Path("added/added_tokens.json").unlink()
    assert begun.resumed().summary() == begun.data.summary() != Phase(*settings, name="new").data.summary()
    Path("run/tokenizer/added_tokens.json").write_text('{"<burn>": 400}')
    with pytest.raises(ValueError, match=r"tokenizer/added_tokens\.json is not as the run left it"):
        begun.resumed()


@pytest.mark.parametrize("path", ["nulls.jsonl", "megatron/uint16"])
def test_a_second_start_reads_no_corpus_and_says_the_same(monkeypatch, path):
    monkeypatch.setattr(stamps, "_CLOCK_TICK_NS", -1)
    shutil.copytree(DATA / "megatron", "megatron")
    write_records("nulls.jsonl", [{"text": None}, {"text": "Some text that fills two samples"}])
    begun = Phase(f"data.path={path}", "model.vocab_size=65536")
    for module, name in ((text_cache, "prepare"), (pairs, "_read_through"), (hashlib, "file_digest")):
        monkeypatch.setattr(module, name, None)
    assert begun.resumed().descriptions(6) == begun.data.descriptions(6)
    assert ("skipped 1 whose text is null" in begun.data.descriptions(6)[0]) == (path == "nulls.jsonl")


def flip_a_bit(path, at):
    """Its size and the time of its last write stay."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("path", "changed", "message"),
    [("a.jsonl", "a.jsonl", "other data"), ("pair", "pair.bin", "has changed since it was prepared")],
)
def test_a_changed_file_is_noticed(monkeypatch, path, changed, message):
    monkeypatch.setattr(stamps, "_CLOCK_TICK_NS", -1)
    main(["prepare", "a.jsonl", "--tokenizer", "bytes", "--out", "pair"])
    begun = Phase(f"data.path={path}")
    flip_a_bit(Path(changed), 20)
    with pytest.raises(ValueError, match=message):
        begun.resumed()


@pytest.mark.parametrize("settings", [["data.path=a.jsonl"], ["data.path=chats.jsonl", "data.format=chat"]])
def test_a_damaged_cache_is_made_again(settings):
    write_records("chats.jsonl", [{"messages": chat(n)} for n in range(8)])
    begun = Phase(*settings, "data.tokenizer=tokenizer", "data.seq_len=64")
    expected = batches_digest(begun.data, range(2))
    for path in begun.folder.tokens.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
        assert batches_digest(begun.resumed(), range(2)) == expected
    flip_a_bit(next(begun.folder.tokens.glob("*.bin")), 2)
    assert batches_digest(begun.resumed(), range(2)) == expected


def test_a_prepared_pair_and_its_copy_know_their_tokenizer():
    main(["prepare", "a.jsonl", "--tokenizer", "tokenizer", "--out", "made/pair"])
    main(["prepare", "b.jsonl", "--tokenizer", "bytes", "--out", "bytes"])
    shutil.copytree("made", "copy")
    Phase("data.path=copy/*", "data.tokenizer=added")  # It differs only in its added tokens.
    for settings in (["data.path=copy", "data.tokenizer=bytes"], ["data.path={bytes: 1, copy: 1}"]):
        with pytest.raises(ValueError, match=r"prepared with the tokenizer tokenizer, but .* are those of bytes"):
            Phase(*settings)
    with pytest.raises(ValueError, match="prepared with the tokenizer bytes"):
        Phase("data.path=copy", name="first").branch("data.path=bytes")


def test_a_long_chat_gives_the_turns_that_fit_and_too_great_a_loss_is_refused():
    write_records("chats.jsonl", [{"messages": chat(n)} for n in (3, 4)])
    settings = "data.path=chats.jsonl", "data.format=chat", "data.tokenizer=tokenizer", "data.held_out=0"
    (whole,) = Phase(*settings, "data.seq_len=99").data.training
    longest = whole.split.catalog.lengths.max() - 1
    with pytest.raises(ValueError, match=rf"Set data\.seq_len={longest} to hold them.*max_dropped_fraction=0\.76"):
        Phase(*settings, f"data.seq_len={longest - 1}")
    (cut,) = Phase(*settings, f"data.seq_len={longest - 1}", "data.max_dropped_fraction=0.76").data.training
    assert sum(map(cut.target_count, range(len(cut)))) == len("xxx") + len("xxxx") + 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.path=null", "data.path is not set"),
        (f"model.pretrained={DATA}/llama", "data.path is not set"),
        ("data.path=set/README.md data.text_key=body", r"README\.md would be read as plain text, which has no 'body'"),
        ("data.path=a.jsonl data.ignored_fields=[x]", "only data.format=chat reads it"),
        ("data.path=megatron/int32", r"outside the vocabulary: model\.vocab_size is 512"),
    ],
)
def test_mistakes_are_named(settings, message):
    shutil.copytree(DATA / "megatron", "megatron")
    with pytest.raises(ValueError, match=message):
        Phase(*settings.split())


def test_only_demonstrations_and_the_runs_that_began_so_read_pythons_sources():
    recipes = [path.stem for path in (DATA.parents[1] / "configs").glob("*.yaml") if "smollm2" not in path.stem]
    assert {name for name in recipes if load_config(name).data.path} == {"glm5-tiny", "glm5-slice"}
    config = shutil.copytree(DATA / "run-v2", Path("old")) / "config.yaml"
    config.write_text(config.read_text().replace("../tokens", ""))
    assert load_config(config).data.path == "python:stdlib"
    assert load_config(config, ["output_dir=new"]).data.path is None
