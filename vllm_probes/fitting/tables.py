"""Reads records from JSONL, JSON, CSV, TSV, Parquet and Excel files as people save them."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import chardet

MAX_FILE_BYTES = 2 << 30
CELL_BYTES = 16  # What even an empty cell of a packed file counts towards that.
MAX_CELL_CHARACTERS = 1 << 24
MAX_TITLE_ROWS = 50
CONTENT_KEYS = {"text", "messages"}
KEYS = CONTENT_KEYS | {"label", "labels", "route", "tools"}
SAMPLED_LINES = 1000
# Unicode, and what Excel saves on Windows in each region.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp932", "gb18030", "cp949", "big5", "cp874"]
ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"]
# A few accents score about as well in any code page, and this is the commonest. Valid UTF-8 has no rival guess.
PRIOR_ODDS = {"Windows-1252": 2}
AUDIT_LINE, AUDIT_KEY = '{"time":', '"request_id":'  # How the audit log starts.
_NOT_ASCII = re.compile(r"\w{0,12}[^\0-\x7f].{0,20}")
_HEADER = "header with a `text` or `messages` column"
Fields = dict[str, object]  # Under lower-case keys.
Record = tuple[str, Fields]  # With where it stands.
Lines = Callable[[], Iterator[str]]  # Each call starts from the top.


def read_records(path: Path) -> Iterator[Record]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a workbook that cannot be read; save it as .xlsx, or the sheet as CSV UTF-8")
    if suffix in (".parquet", ".pq"):
        return _parquet_records(path)
    if suffix in (".xlsx", ".xlsm"):
        return _workbook_records(path)
    lines = _decoded(path)
    start = next(filter(None, map(str.strip, lines())), "")[:200]
    if "\0" in start[:4]:
        raise ValueError(f"{path} is not text, or is UTF-16 without a byte order mark; save it as UTF-8")
    is_json = suffix in (".jsonl", ".ndjson", ".json") or start.startswith("{")
    return _json_records(path, lines, start) if is_json else _csv_records(path, lines, start)


def _decoded(path: Path) -> Lines:
    """A line at a time, since the whole of a large log as text would take several times its size."""
    data = path.read_bytes()
    # Plain lines say nothing of the encoding, and many would drown out a few that do.
    telling = (line for number, line in enumerate(io.BytesIO(data)) if number == 0 or not line.isascii())
    sample = data if b"\0" in data else b"".join(islice(telling, SAMPLED_LINES))  # UTF-16 cannot be cut into lines.
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8"
    )
    best = max(guesses, key=lambda guess: guess["confidence"] * PRIOR_ODDS.get(guess["encoding"] or "", 1))
    encoding = best["encoding"] or "utf-8"

    def lines() -> Iterator[str]:
        try:
            yield from io.TextIOWrapper(io.BytesIO(data), encoding)
        except UnicodeError as error:
            raise ValueError(f"{path} is not text in a known encoding ({error}); save it as UTF-8") from None

    # Any other encoding is a guess, so the user is shown what came of it.
    is_guess = not encoding.lower().startswith(("utf", "ascii"))
    if is_guess and (words := next(filter(None, map(_NOT_ASCII.search, lines())), None)):
        warnings.warn(
            f"{path} is not UTF-8; reading it as {encoding}. If {words[0]!r} is wrong, save it as UTF-8", stacklevel=2
        )
    return lines


def _too_large(path: Path) -> ValueError:
    return ValueError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB; split it")


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # Slow to import, like the next.

    from .parquet import unpacks_past

    try:
        if unpacks_past(path, MAX_FILE_BYTES, CELL_BYTES):
            raise _too_large(path)
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", {_key(key): _without_nulls(value) for key, value in row.items()}
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _without_nulls(value: object) -> object:
    """Parquet gives each message every field that any message has."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _sheets(path: Path) -> dict[str, list[list[str]]] | None:
    """None past the limit. Many cells can share one long text, and a far cell makes all before it in its row."""
    import openpyxl
    from openpyxl.utils.escape import unescape  # Excel writes a carriage return as _x000D_.

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            return None
    sheets: dict[str, list[list[str]]] = {}
    size = 0
    for sheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
        sheets[sheet.title] = rows = []
        for row in sheet.iter_rows(values_only=True):
            rows.append(["" if cell is None else unescape(str(cell)) for cell in row])
            if (size := size + CELL_BYTES * len(row) + sum(map(len, rows[-1]))) > MAX_FILE_BYTES:
                return None
    return sheets


def _workbook_records(path: Path) -> Iterator[Record]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles.
            sheets = _sheets(path)
    except Exception as error:  # Those of its zip, XML and cell readers.
        raise ValueError(f"{path} is not a readable Excel workbook: {error}") from None
    if sheets is None:
        raise _too_large(path)
    headers = {title: header for title, rows in sheets.items() if (header := _header(rows))}
    if len(headers) != 1:
        found = f"examples on the sheets {' and '.join(map(repr, headers))}; keep one" if headers else f"no {_HEADER}"
        raise ValueError(f"{path}: found {found}")
    [(title, (_, number, _, keys))] = headers.items()
    return _rows_below(path, sheets[title], -number, keys, None)


def _json_records(path: Path, lines: Lines, start: str) -> Iterator[Record]:
    is_array = start.startswith("[")
    is_log = not is_array and AUDIT_KEY in start
    for number, line in enumerate(["".join(lines())] if is_array else lines(), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            if is_log and line.startswith(AUDIT_LINE[: len(line.rstrip())]):
                warnings.warn(f"{path}, line {number} is cut short, as after a full disk; leaving it out", stacklevel=2)
                continue
            raise ValueError(
                f"{path}, line {error.lineno if is_array else number}: not valid JSON: {error.msg}"
            ) from None
        except RecursionError:
            raise ValueError(f"{path}, line {number}: nested too deeply") from None
        for item, record in enumerate(value if is_array else [value], 1):
            place = f"{path}, item {item}" if is_array else f"{path}, line {number}"
            if not isinstance(record, dict):
                raise ValueError(f'{place}: expected an object such as {{"text": ..., "labels": [...]}}')
            yield place, {_key(key): field for key, field in record.items()}


def _csv_records(path: Path, lines: Lines, start: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)

    def rows(delimiter: str) -> Iterator[list[str]]:
        return csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)

    headers = [(header, delimiter) for delimiter in "\t,;|" if (header := _header(rows(delimiter)))]
    if not headers:
        raise ValueError(f"{path}: found no {_HEADER}; it starts {start[:80]!r}")
    (_, number, _, keys), delimiter = max(headers, key=lambda found: found[0][:3])
    return _rows_below(path, rows(delimiter), -number, keys, delimiter)


def _header(rows: Iterable[Sequence[str]]) -> tuple[int, int, int, list[str]] | None:
    """The row that names the most known columns: that count, minus its number, its length, and its keys."""
    headers = []
    with suppress(csv.Error):
        for number, cells in enumerate(islice(rows, MAX_TITLE_ROWS), 1):
            if CONTENT_KEYS & set(keys := list(map(_key, cells))):
                headers.append((len(KEYS & set(keys)), -number, len(keys), keys))
    return max(headers, default=None)


def _rows_below(
    path: Path, rows: Iterable[Sequence[str]], header: int, keys: list[str], delimiter: str | None
) -> Iterator[Record]:
    if repeated := [key for key in KEYS if keys.count(key) > 1]:
        raise ValueError(f"{path}: the column `{repeated[0]}` appears twice; put several labels in one cell, as a; b")
    number = header
    try:
        for number, row in enumerate(islice(rows, header, None), header + 1):
            cells = [cell.strip() for cell in row]
            is_rule = len(cells) < len(keys) and not any(map(str.isalnum, "".join(cells)))  # Such as ``` or ----
            if not any(cells) or is_rule or list(map(_key, cells)) == keys:
                continue
            if delimiter and any(cells[len(keys) :]):
                raise ValueError(
                    f"{path}, row {number}: more cells than the header has; quote text that holds {delimiter!r}"
                )
            yield f"{path}, row {number}", dict(zip(keys, cells + [""] * len(keys), strict=False))
    except csv.Error as error:
        cause = f"a cell exceeds the limit of {MAX_CELL_CHARACTERS} characters" if "limit" in str(error) else error
        raise ValueError(f"{path}, row {number + 1}: {cause}; check its quotes") from None


def _key(name: str) -> str:
    return name.strip().lower()
