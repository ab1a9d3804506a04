import math

import numpy as np
import pytest

from jaxmuon.data.text import MAX_TEXT_BYTES, byte_entropy, read_text


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")], ids=["clean", "windows", "mac"]
)
def test_line_ends_and_a_byte_order_mark_make_no_difference(tmp_path, encoding, newline):
    path = tmp_path / "my text.txt"
    path.write_text("café\n\nau lait\n", encoding=encoding, newline=newline)
    assert read_text(path).tobytes() == b"caf\xc3\xa9\n\nau lait\n"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_refused_with_its_line(tmp_path, encoding, line):
    path = tmp_path / "text.txt"
    path.write_text("one\ncafé\n", encoding=encoding)
    with pytest.raises(ValueError, match=f"text.txt is not UTF-8: line {line}"):
        read_text(path)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        read_text(tmp_path / "huge.txt")


def test_byte_entropy():
    assert byte_entropy(np.uint8([0, 0, 254, 255])) == pytest.approx(1.5 * math.log(2))
