"""`jaxmuon prepare`, from files as people save them to tokens."""

import gzip
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import tokenizers

from jaxmuon.cli import main
from jaxmuon.data.files import documents, records

TEXTS = ["Café au lait", "two\nlines", "\u2028 日本語 🙂"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
ARRAY = json.dumps([{"id": [1, {"text": 2}], "text": text} for text in TEXTS], indent=2)
CSV = 'id,text\n1,Café au lait\n2,"two\nlines"\n3,\u2028 日本語 🙂\n'


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def table_file(new_writer, texts):
    table, file = pyarrow.table({"id": range(len(texts)), "text": texts}), io.BytesIO()
    with new_writer(file, table.schema) as writer:
        for batch in table.to_batches(2):
            writer.write_batch(batch)
    return file.getvalue()


def prepared(path, tokenizer="bytes", *options):
    """The documents of the pair, read without the code under test."""
    main(["prepare", str(path), "--tokenizer", str(tokenizer), "--out", f"{path}-out/p", *options])
    index = Path(f"{path}-out/p.idx").read_bytes()
    lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34)
    return [ids.tolist() for ids in np.split(np.fromfile(f"{path}-out/p.bin", "<u2"), np.cumsum(lengths)[:-1])]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("my text.txt", "\ufeffcafé\r\n\r\nau\rlait\r\n".encode(), ["café\n\nau\nlait\n"]),
        ("notes [1].rst.gz", gzip.compress("é\n".encode()), ["é\n"]),
        ("clean.jsonl", LINES.encode(), TEXTS),
        ("WINDOWS.JSONL", ("\ufeff\n" + LINES + ' \n{"text": ""}').replace("\n", "\r\n\r\n").encode(), TEXTS),
        ("c4.json.gz", gzip.compress(LINES.encode()), TEXTS),
        ("two frames.jsonl.zst", zstd(LINES[:20]) + zstd(LINES[20:]), TEXTS),
        ("book.txt.ZSTD", zstd("é\r\n"), ["é\n"]),
        ("array.json", f"\ufeff\n {ARRAY}\n".encode(), TEXTS),
        ("plain.csv", CSV.encode(), TEXTS),
        ("excel.csv", f"\ufeffsep=;\n{CSV},\n".replace(",", ";").replace("\n", "\r\n").encode(), TEXTS),
        ("typed.csv", f"\n{CSV}\n{CSV}".replace(",", ", ").encode(), TEXTS * 2),
        ("quoted.tsv", CSV.replace(",", "\t").encode(), TEXTS),
        ("letter.csv", b'id,text\n1,"Dear Ann\nThanks, Bob"\n', ["Dear Ann\nThanks, Bob"]),
        ("one column.csv", b'text\n a;b\n"c, ""d"""\n', [" a;b", 'c, "d"']),
        ("long cell.tsv.zst", zstd(f"a,b\ttext\n1\t{'x,' * 70_000}"), ["x," * 70_000]),
        ("stream.arrow", table_file(pyarrow.ipc.new_stream, TEXTS), TEXTS),
        ("file.arrow", table_file(pyarrow.ipc.new_file, pyarrow.array(TEXTS).dictionary_encode()), TEXTS),
        ("table.parquet", table_file(pyarrow.parquet.ParquetWriter, TEXTS), TEXTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_the_clean_text(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert [bytes(ids).decode() for ids in prepared(tmp_path / name)] == expected


def test_an_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ARRAY", len(ARRAY) - 1)
    (path := tmp_path / "a.json").write_text(ARRAY)
    with pytest.raises(SystemExit, match="Save it as JSON Lines"):
        prepared(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"text": null}\n{"text": "a"}\n{"text": ""}\n{"text": null}\n{"text": null}'),
        ("a.csv", b'id,text\n1,\n2,a\n\n3,""\n,\n'),
        ("a.arrow", table_file(pyarrow.ipc.new_stream, [None, None, "a", None])),
        ("a.parquet", table_file(pyarrow.parquet.ParquetWriter, [None, None, "a", None])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_null_texts_are_skipped_and_counted(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    assert prepared(tmp_path / name) == [[ord("a")]]
    assert "Documents  1; skipped 3 whose text is null" in capsys.readouterr().out


def test_the_text_key_is_never_ignored(tmp_path):
    for name in ("a.csv", "a.dat"):
        (tmp_path / name).write_text("text,body\na,b\n")
    assert prepared(tmp_path / "a.csv", "bytes", "--text-key", "body") == [[ord("b")]]
    for key in ("body", "text"):
        with pytest.raises(SystemExit, match=rf"a\.dat would be read as plain text, which has no '{key}'"):
            prepared(tmp_path / "a.dat", "bytes", "--text-key", key)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", ("one\n" * 9000 + "café").encode("cp1252"), "a.txt is not UTF-8 text: line 9001 has the byte 0xe9"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt is not UTF-8 text: line 1"),
        ("a.txt", b"", "no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3 is not one whole JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"line 1 has no 'text', but \['body'\]"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1 has 'text' twice"),
        ("a.jsonl", b'{"text": 3}', "line 1: 'text' must be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 has half of a character"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1 is not one whole JSON object, as in JSON Lines: it is nested too"),
        ("a.json", b'[{"text": "a"},\n"b"]', "record 2 is not a JSON object"),
        ("a.json", b'[{"text": "a"}', "is not one whole JSON array"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2 is not one whole JSON array"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"id;body\n1;a", r"line 1 has no 'text', but \['id', 'body'\]"),
        ("a.csv", b'text\n"a\nb"\nc, d', "line 4 has 2 cells, but the header has 1"),
        ("a.csv", b'text\n"a\nb\n', "line 2 starts a row that cannot be read"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\n\n3\tc"\n', "line 2 opens a double quote that closes 3 lines later"),
        ("a.tsv", b'text\n"a\nb"\n', "line 2 opens a double quote"),
        ("a.jsonl.zst", zstd(LINES)[:-3], "a.jsonl.zst is damaged or cut short"),
        ("a.jsonl.xz", b"text", "a.jsonl.xz is compressed or archived in a way that is not read"),
        ("a.pdf", b"%PDF-1.4", "a.pdf is not plain text"),
        ("a.arrow", table_file(pyarrow.ipc.new_stream, TEXTS)[:-20], "a.arrow is not Arrow, or is damaged"),
        ("a.arrow", table_file(pyarrow.ipc.new_stream, TEXTS)[:-8], "does not end as a stream does"),
        ("a.arrow", table_file(pyarrow.ipc.new_stream, TEXTS)[:-8] + bytes(99), "does not end as a stream does"),
        ("a.arrow", table_file(pyarrow.ipc.new_stream, [None, None, 3]), "row 3: 'text' must be text, but is 3"),
        (
            "a.arrow",  # The first text is said to end far outside the file.
            table_file(pyarrow.ipc.new_stream, ["x" * 77, "y"]).replace(b"M\0\0\0N", b"M\0\0\x7fN"),
            "a.arrow is not Arrow, or is damaged",
        ),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "a.jsonl.gz is damaged or cut short"),
        ("a.parquet", b"text", "a.parquet is not Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained_and_leaves_the_earlier_pair(tmp_path, name, content, message):
    (out := tmp_path / f"{name}-out").mkdir()
    for path, written in {out / "p.bin": b"old", out / "p.idx": b"old", tmp_path / name: content}.items():
        path.write_bytes(written)
    with pytest.raises(SystemExit, match=message):
        prepared(tmp_path / name)
    assert [path.read_bytes() for path in out.iterdir()] == [b"old", b"old"]


@pytest.mark.parametrize(("name", "end"), [("byte_level", 0), ("prefixed", 2)])
def test_a_document_in_fragments_has_the_tokens_of_the_whole(name, end, data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_SIZE", 100)
    text = "The update of a matrix,  is orthogonal.\n\n    Each (step) moves it.\nweights\n" * 50
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'text': text})}\n" * 2)
    spec = json.loads((data_dir / "tokenizers" / name / "tokenizer.json").read_bytes()) | {"truncation": None}
    whole = tokenizers.Tokenizer.from_str(json.dumps(spec))
    whole = whole.compile() if hasattr(whole, "compile") else whole
    assert prepared(tmp_path / "a.jsonl", data_dir / "tokenizers" / name) == [[*whole.encode(text).ids, end]] * 2


def test_memory_does_not_grow_with_a_text_that_has_no_spaces(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"x" * 50_000_000)
    tracemalloc.start()
    main(["prepare", str(tmp_path / "a.txt"), "--tokenizer", "bytes", "--out", str(tmp_path / "p")])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tmp_path / "p.bin").stat().st_size == 100_000_000
    assert peak < 25_000_000
