import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_probes.fitting.examples import read_contexts, read_examples, respell
from vllm_probes.fitting.mistakes import conflicts, similar_labels

ROWS = [('Café, "naïve"; déjà vu', {"medical", "advice"}), ("Two\nlines", {"legal"}), ("=1+1", set())]


def read(tmp_path, content, name="rows.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(example.text, set(example.labels)) for example in read_examples(tmp_path / name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@given(
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Support prompts, March\r\n\r\n", "sep=;\r\n"]),
    header=st.sampled_from([["text", "labels", "notes"], [" Text", "LABEL ", ""]]),
    joiner=st.sampled_from([";", ", ", "|", "\n"]),
)
def test_spreadsheets_as_people_save_them(tmp_path_factory, encoding, delimiter, title, header, joiner):
    writer = csv.writer(text := io.StringIO(title, newline=""), delimiter=delimiter)
    text.seek(len(title))
    writer.writerows([header, ["", "", ""], *([row, joiner.join(sorted(labels)), "x"] for row, labels in ROWS), []])
    assert read(tmp_path_factory.getbasetemp(), text.getvalue().encode(encoding)) == ROWS


def test_json_forms(tmp_path):
    records = [
        {"Text": ROWS[0][0], "labels": "['medical', 'advice']"},
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": part} for part in ("Two", "lines")]}],
            "label": "legal",
        },
        {"text": "=1+1", "label": None},
    ]
    assert read(tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), "rows.jsonl") == ROWS
    assert read(tmp_path, json.dumps(records, indent=2), "rows.json") == ROWS
    assert read(tmp_path, '{"text": "a\u2028b"}', "rows.jsonl") == [("a\u2028b", set())]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("text,label\n", "no examples"),
        ("question,label\nHi,a", "no header with a `text`"),
        ("text,label\nHi, there,a", "row 2: more cells"),
        ('text,label\nHi,a\n"Open,b\nMore,c', "row 3: .*quotes"),
        ("text,label\n,a", "row 2: `text` must be a non-empty"),
        ("text,label,label\nHi,a,b", "appears twice"),
        ("text,label\nHi,../up", "row 2: .*cannot name a folder"),
        ('{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ('{"txt": "a"}', r"line 1: no `text` or `messages` among \['txt'\]"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "must be text"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "no user message"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_row(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_likely_mistakes_are_pointed_out(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\nA,medical\nB,medical\nC,Medical\nD,medcial\n a ,legal")
    examples, changes = respell(read_examples(tmp_path / "rows.csv"))
    assert changes == {"Medical": "medical"} and examples[2].labels == {"medical"}
    assert [
        "'medical' and 'medcial'" in note for note in similar_labels(["medical", "legal", "medcial", "tier1", "tier2"])
    ] == [True]
    assert ["row 2" in note and "row 6" in note for note in conflicts(examples)] == [True]


def test_contexts(tmp_path):
    (tmp_path / "c.jsonl").write_text(
        '{"text": "Be kind"}\n{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    assert [[message["role"] for message in context] for context in read_contexts(tmp_path / "c.jsonl")] == [
        ["system"],
        ["user", "assistant"],
    ]
