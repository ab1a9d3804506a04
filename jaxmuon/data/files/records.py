"""The texts of records that are themselves written as text: JSON Lines, JSON arrays, CSV and TSV."""

import csv
import dataclasses
import io
import itertools
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_RECORD = 2**26  # Characters.
MAX_ARRAY = 2**29  # Characters of a JSON array, which is read whole.
_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # A dict would hide a key that is given twice.
_EXCEL_HINT = re.compile(r"sep=.\n")  # A line above the header that tells Excel the delimiter.


@dataclasses.dataclass
class TextField:
    """The field or column that has each record's text, and how many records have had a null there.

    Unless it `trusts_quotes`, a quoted cell is refused if its lines could also be rows of their own.
    """

    key: str
    trusts_quotes: bool = False
    nulls: int = 0

    def position(self, names: Sequence[str], where: str) -> int:
        if self.key not in names:
            shown = [name[:40] for name in names[:10]]
            is_chat = {"messages", "conversations", "completion", "instruction"}.intersection(names)
            chats = " For chats, set data.format=chat." if is_chat else ""
            raise ValueError(
                f"{where} has no {self.key!r}, but {shown}.{chats} Name the text with data.text_key, or --text-key."
            )
        if names.count(self.key) > 1:
            raise ValueError(f"{where} has {self.key!r} twice.")
        return names.index(self.key)

    def text(self, value: object, where: str) -> str:
        """A null is counted, and gives an empty text."""
        if value is None:
            self.nulls += 1
            return ""
        if not isinstance(value, str):
            raise ValueError(f"{where}: {self.key!r} must be text, but is {reprlib.repr(value):.40}.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{where} has half of a character, {value[error.start]!r}.") from None
        return value


def check_text(text: str, path: Path, first_line: int) -> None:
    """Refuses bytes that were not UTF-8, which decoding has turned into lone surrogates."""
    try:
        text.encode()
        position = text.find("\0")  # UTF-16 without a byte-order mark may be valid UTF-8 otherwise.
    except UnicodeEncodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        byte = ord(text[position]) % 256
        raise ValueError(
            f"{path} is not UTF-8 text: line {line} has the byte {byte:#04x}. Save it as UTF-8, or unpack it."
        )


def json_texts(path: Path, file: io.TextIOWrapper, field: TextField) -> Iterator[str]:
    for where, record in json_records(path, file, _JSON):
        yield _text_of_object(record, where, field)


def json_records(path: Path, file: io.TextIOWrapper, decoder: json.JSONDecoder) -> Iterator[tuple[str, object]]:
    """Each record, after where it is: those of one array if the file starts with a bracket, and else one a line."""
    number = 1
    first = file.read(1)
    while first.isspace():
        number += first == "\n"
        first = file.read(1)
    if first == "[":
        yield from _array_records(path, file, decoder, number)
        return
    for line in _lines(path, file, number, first):
        if not line.isspace():
            where = f"{path}, line {number}"
            try:
                record = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where} is not one whole JSON object, as in JSON Lines: {_reason(error)}.") from None
            yield where, record
        number += 1


def csv_texts(path: Path, file: io.TextIOWrapper, field: TextField, delimiters: str) -> Iterator[str]:
    """Reads the rows under a header. Of `delimiters`, the one that sets the text's column apart there is used."""
    rows = _rows(path, _lines(path, file), field, delimiters)
    where, header = next(((where, cells) for where, cells in rows if not _is_blank(cells)), ("", []))
    if not header:
        return
    column = field.position([name.strip() for name in header], where)
    for where, cells in rows:
        if _is_blank(cells):
            field.nulls += len(cells) == len(header)  # Or else it is only a blank line.
        elif len(cells) != len(header):
            raise ValueError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}. "
                "Put double quotes round each cell that holds a comma, another separator or a line end."
            )
        elif cells != header or len(header) == 1:  # Files that were joined end to end repeat it.
            yield field.text(cells[column] or None, where)


def has_column(path: Path, file: io.TextIOWrapper, key: str, delimiters: str) -> bool:
    rows = _rows(path, _lines(path, file), TextField(key), delimiters)
    header = next((cells for _, cells in rows if not _is_blank(cells)), [])
    return key in (name.strip() for name in header)


def _lines(path: Path, file: io.TextIOWrapper, number: int = 1, start: str = "") -> Iterator[str]:
    """The rest of a file's lines. `start` has been read already, from line `number`."""
    line = start + file.readline(MAX_RECORD)
    while line:
        if len(line) >= MAX_RECORD:
            raise ValueError(f"{path}, line {number} is longer than the limit of {MAX_RECORD:,} characters.")
        check_text(line, path, number)
        yield line
        line = file.readline(MAX_RECORD)
        number = number + 1


def _text_of_object(record: object, where: str, field: TextField) -> str:
    if not isinstance(record, tuple):
        raise ValueError(f'{where} is not a JSON object. Each record must be one, such as {{"{field.key}": "..."}}.')
    _, value = record[field.position([name for name, _ in record], where)]
    return field.text(value, where)


def _reason(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))


def _array_records(
    path: Path, file: io.TextIOWrapper, decoder: json.JSONDecoder, first_line: int
) -> Iterator[tuple[str, object]]:
    """Reads what follows an array's opening bracket."""
    text = "[" + file.read(MAX_ARRAY)
    if len(text) > MAX_ARRAY:
        raise ValueError(
            f"{path} is a JSON array of more than {MAX_ARRAY:,} characters, which is the limit. Save it as JSON Lines, "
            "with a record on each line, which gives the same tokens."
        )
    check_text(text, path, first_line)
    try:
        records = decoder.decode(text)
    except (ValueError, RecursionError) as error:
        line = f", line {first_line + error.lineno - 1}" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(f"{path}{line} is not one whole JSON array: {_reason(error)}.") from None
    for number, record in enumerate(records, 1):
        yield f"{path}, record {number}", record


def _delimiter(header: str, key: str, delimiters: str) -> str:
    """The first under which the header names the key. Failing that the commonest, for the error to list the columns."""
    for delimiter in delimiters:
        if key in (name.strip().strip('"') for name in header.split(delimiter)):
            return delimiter
    return max(delimiters, key=header.count)


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _check_quotes(lines: Sequence[str], columns: int, where: str) -> None:
    """Many a TSV has no quoting. A text that starts with a quote would then run on to the next that ends in one."""
    if all(line.count("\t") + 1 == columns for line in (lines[0], lines[-1])):
        raise ValueError(
            f"{where} opens a double quote that closes {len(lines) - 1} lines later, but both those lines could be "
            "rows too. Save the table as JSON Lines or Parquet, or if the quote is part of the text, put its cell in "
            "double quotes and double those inside."
        )


def _rows(path: Path, lines: Iterator[str], field: TextField, delimiters: str) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, after where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # It is the whole process's, and 128 Ki by default.
    blank_lines = 0
    header = next(lines, "")
    while header and (_EXCEL_HINT.fullmatch(header) or not header.strip(f" \n{delimiters}")):
        blank_lines += 1
        header = next(lines, "")
    delimiter = _delimiter(header, field.key, delimiters)
    row_lines = []

    def noting_lines() -> Iterator[str]:
        for line in itertools.chain(itertools.repeat("\n", blank_lines), [header], lines):
            row_lines.append(line)
            yield line

    reader = csv.reader(
        noting_lines(),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,  # A space that starts a text is otherwise part of it.
        strict=True,  # Or a quote that is never closed would swallow the rows after it.
    )
    where = f"{path}, line 1"
    try:
        for cells in reader:
            if len(row_lines) > 1 and delimiter == "\t" and not field.trusts_quotes:
                _check_quotes(row_lines, header.count(delimiter) + 1, where)
            row_lines.clear()
            yield where, cells
            where = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise ValueError(
            f"{where} starts a row that cannot be read: {reason}. "
            "A cell that starts with a double quote must end with one, and double those inside it."
        ) from None
