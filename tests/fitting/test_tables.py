import json
import warnings

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from vllm_probes.core.messages import tool_exchange, user
from vllm_probes.fitting.examples import read_examples
from vllm_probes.fitting.tables import read_records

PLAIN_ROWS = "What is the weather like today?,other\r\n" * 6000  # More than a detector looks at.


def read(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.text, set(row.labels)) for row in read_examples(path)]


def log_line(messages, **fields):
    line = {"time": "2026-01-01T00:00:00.000+00:00", "request_id": "r", "finish_reasons": ["stop"], "policy": "p"}
    return json.dumps(line | {"route": None} | ({} if messages is None else {"messages": messages}) | fields) + "\n"


@given(st.lists(st.text() | st.text("aeé µ€×Ã©"), min_size=1, max_size=4), st.sampled_from(["utf-8", "utf-8-sig"]))
@example(["5 µg", "€23", "×2"], "utf-8")
@example(["soufflé"], "utf-8")
@example(['<meta charset="windows-1251"> é', "# coding: cp1252 é"], "utf-8")
@example(["a" * 300_000 + "é"], "utf-8")
def test_valid_utf8_is_always_utf8(tmp_path_factory, texts, encoding):
    path = tmp_path_factory.getbasetemp() / "utf8.jsonl"
    path.write_bytes("\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts).encode(encoding))
    with warnings.catch_warnings(action="error"):
        assert [record["text"] for _, record in read_records(path)] == texts


@pytest.mark.parametrize("before", ["", PLAIN_ROWS], ids=["alone", "after plain rows"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "soufflé"),
        ("cp1252", "5 µg"),
        ("cp1252", "It’s “fine” – for €23"),
        ("cp1250", "Bolí mě hlava a nevím co mám dělat"),
        ("cp1251", "Какую дозу мне принять?"),
        ("cp1253", "Πονάει το κεφάλι μου"),
        ("shift_jis", "頭が痛いです"),
        ("gbk", "我头疼，应该吃什么药"),
        ("cp949", "머리가 아파요"),
    ],
)
def test_excels_code_pages_are_read_and_named(tmp_path, encoding, text, before):
    with pytest.warns(UserWarning, match="is not UTF-8; reading it as"):
        rows = read(tmp_path / "rows.csv", f"text,label\r\n{before}{text},a\r\n".encode(encoding))
    assert rows[-1] == (text, {"a"})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["plain", "上の薬 é 😀"])
def test_unicode_text_with_a_byte_order_mark(tmp_path, encoding, text):
    assert read(tmp_path / "rows.txt", f"\ufefftext\tlabel\r\n{text}\ta\r\n".encode(encoding)) == [(text, {"a"})]


def test_an_encoding_that_cannot_be_read_is_named_as_the_cause(tmp_path):
    with pytest.raises(ValueError, match="UTF-16 without a byte order mark"):
        read(tmp_path / "rows.csv", "text,label\nHi,a".encode("utf-16-le"))
    with pytest.raises(ValueError, match="known encoding"):
        read(tmp_path / "rows.csv", ("text,label\n" + "Café,a\n" * 2000).encode() + "Café,a\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="If .* is wrong, save it as UTF-8"):
        read(tmp_path / "rows.csv", "text,label\nКакую дозу мне принять?,a\n".encode("koi8-r"))


@pytest.mark.parametrize("form", [list, tuple, set, frozenset, np.array, lambda names: list(np.array(names))])
@pytest.mark.parametrize("names", [[], ["medical"], ["medical", "advice"], ["small talk", "it's"], [1, 2]])
def test_collections_as_pandas_writes_them(tmp_path, form, names):
    cell = str(form(names)).replace('"', '""')
    assert read(tmp_path / "rows.csv", f'text,labels\nHi,"{cell}"') == [("Hi", set(map(str, names)))]


def test_parquet(tmp_path):
    chats = [[user("Hi")], [user("Look"), {"role": "tool", "tool_call_id": "a", "content": "Found"}]]
    pyarrow.parquet.write_table(
        pyarrow.table({"Messages": chats, "labels": [["medical", "advice"], None]}), tmp_path / "rows.parquet"
    )
    rows = read_examples(tmp_path / "rows.parquet")
    assert [(row.messages, row.labels) for row in rows] == [(chats[0], {"medical", "advice"}), (chats[1], set())]


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the other sheet"])
    sheet = book.create_sheet("March")
    for row in [["Support prompts"], [], ["Text", "Labels"], ["Café_x000D_\nau lait", "a; b"], [], [42, 1], ["Hi"]]:
        sheet.append(row)
    book.save(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.xlsx") == [("Café\r\nau lait", {"a", "b"}), ("42", {"1"}), ("Hi", set())]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "rows.xlsx")
    with pytest.raises(ValueError, match="'March' and 'March Copy'; keep one"):
        read(tmp_path / "rows.xlsx")


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "Excel"), ("a.parquet", "Parquet"), ("a.xls", "as .xlsx")])
def test_unreadable_files_name_their_format(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, "text,label\nHi,a")


@pytest.mark.parametrize(("name", "form"), [("a.csv", "text,label\n%s,a"), ("a.jsonl", '{"text": "%s"}')])
def test_a_huge_row_is_refused_as_it_is_read(tmp_path, name, form):
    with pytest.raises(ValueError, match=r"(row 2|line 1): .*exceeds? the limit"):
        read(tmp_path / name, form % ("word " * 4_000_000))


def test_audit_lines(tmp_path):
    chat = [user("Look"), *tool_exchange("search", "Found")]
    lines = [log_line(chat, route="a", shadow_route="b"), log_line([]), log_line([user("x")], action="error")]
    (tmp_path / "audit.jsonl").write_text("".join([*lines, log_line([user("Hi")])]))
    rows = read_examples(tmp_path / "audit.jsonl")
    assert [(row.messages, row.route) for row in rows] == [(chat, None), ([user("Hi")], None)]  # No truth.
    assert not any(row.is_labelled for row in rows)


@pytest.mark.parametrize(
    "bad",
    [
        log_line([{"role": "assistant", "content": "Hi"}]),
        log_line(None),
        log_line([user("\ud800")]),
        log_line([{"content": 1}]),
        log_line([user("Hi")])[:90] + "\n",
    ],
    ids=["no request", "no prompt", "surrogate", "no role", "torn"],
)
def test_one_bad_line_does_not_spoil_a_log(tmp_path, bad):
    with pytest.warns(UserWarning, match="line 2"):
        assert read(tmp_path / "audit.jsonl", log_line([user("Hi")]) + bad) == [("Hi", set())]


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


@pytest.mark.parametrize("kind", ["repeated text", "one row of many messages", "empty rows"])
def test_a_small_parquet_file_that_unpacks_to_gigabytes_is_refused_before_any_row(tmp_path, kind):
    texts = repeated("a " * 3_500_000, 1000)
    table = {
        "repeated text": lambda: {"text": texts},
        "one row of many messages": lambda: {
            "messages": pyarrow.ListArray.from_arrays([0, 1000], pyarrow.StructArray.from_arrays([texts], ["content"]))
        },
        "empty rows": lambda: {"text": pyarrow.nulls(140_000_000)},
    }[kind]()
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet", **options)
    with pytest.raises(ValueError, match="unpacks to more than the limit of 2 GiB"):
        next(read_records(tmp_path / "a.parquet"))


@pytest.mark.parametrize("kind", ["delta", "shared text", "far cells", "large sheet"])
def test_other_packed_files_meet_the_limit_too(tmp_path, monkeypatch, kind):
    if kind == "delta":
        table, path = pyarrow.table({"text": ["word " * 2000] * 100}), tmp_path / "a.parquet"
        pyarrow.parquet.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    else:
        book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
        book.active.append(["text"])
        for number in range(100):
            text = {"shared text": "word " * 2000, "large sheet": f"{number}{' word' * 2000}"}.get(kind, "word")
            book.active.append({1: text, 1000: "far"} if kind == "far cells" else [text])
        book.save(path)
    assert len(read(path)) == 100
    monkeypatch.setattr("vllm_probes.fitting.tables.MAX_FILE_BYTES", 500_000)
    with pytest.raises(ValueError, match="unpacks to more than the limit"):
        read(path)
