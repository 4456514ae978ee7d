import copy
import csv
import json
import re

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from vllm_probes.cli.loading import load_examples
from vllm_probes.cli.main import main
from vllm_probes.cli.review import row_of, write_spreadsheet
from vllm_probes.core.messages import assistant, system, tool_exchange, user
from vllm_probes.evaluation import review
from vllm_probes.evaluation.review import Candidate, Pick
from vllm_probes.fitting.cells import conversation_in
from vllm_probes.fitting.examples import read_examples

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A+=" * 20_000}}
AWKWARD = ["=", "+", "-", "@", "'", '"', " ", "\t", "\r", "\n", "\0", ";", ",", "…", "_x0041_", "#N/A", "007", "a"]
TEXTS = st.text() | st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)


def line(prompt, scores=None, **fields):
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    record = {"time": "2026-01-01T00:00:00.000+00:00", "request_id": "chatcmpl-1", "tenant": None, "policy": "p"}
    scores = {"medical": -1.0} if scores is None else scores
    return record | {"finish_reasons": ["stop"], "route": None, "scores": scores, "messages": messages} | fields


def run(folder, lines, *options, out="out.csv"):
    (folder / "audit.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    return main(["review", "--data", str(folder / "audit.jsonl"), "--out", str(folder / out), *map(str, options)])


def cells(path):
    if path.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.iter_rows())
        assert not any(cell.data_type in "fe" for row in rows for cell in row)
        return [[cell.value or "" for cell in row] for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def picked(folder, lines, *options, out="out.csv"):
    assert run(folder, lines, *options, out=out) == 0
    return [row.text for row in read_examples(folder / out)]


def edit(path, column, value):
    header, row = cells(path)
    row[header.index(column)] = value
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, row])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@given(content=TEXTS.filter(str.strip), other=TEXTS, has_tools=st.booleans())
@example(content="=" + "😀 " * 30_000, other=" =…" * 20_000, has_tools=True)
@example(content=[{"type": "text", "text": "=What is this?"}, IMAGE], other="", has_tools=False)
def test_a_spreadsheet_gives_back_the_same_messages(tmp_path_factory, suffix, content, other, has_tools):
    messages = [system(other), user(other), assistant(other), user(content)]
    messages = conversation_in(messages + (tool_exchange("search", other) if has_tools else []))
    tools = [{"type": "function", "function": {"name": "search", "description": other}}] if has_tools else None
    candidate = Candidate(copy.deepcopy(messages), 3, tools, {}, other, 1)
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    path.unlink(missing_ok=True)
    write_spreadsheet(path, [row_of(Pick(candidate, [], "why"))])
    [row] = read_examples(path)
    assert (row.messages, row.tools) == (messages, tools)
    for cell in cells(path)[1]:
        assert not re.match(r"\s*[=+\-@]", cell) and len(cell.encode("utf-16-le")) <= 2 * 32_767


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx"])
@pytest.mark.parametrize("names", [["advice", "medical"], ["-1", "@home"], ["a, b"]])
def test_fit_reads_the_guesses_beside_the_first_file(tmp_path, out, names):
    chat = [system("Be kind"), user("Hi"), assistant("Hello"), user("=Dose?")]
    scores = dict.fromkeys(names, 0.5) | {"legal": -3.0, "toxic": 4.0}
    assert run(tmp_path, [line(chat, scores, monitors=["toxic"])], "--only", "legal", out=out) == 0
    header, row = cells(tmp_path / out)
    assert header == ["text", "labels", "why", "request_id", "review_context"]
    assert (row[0], row[3], json.loads(row[4])) == ("'=Dose?", "chatcmpl-1", [*chat[:3], {"role": "user"}])
    assert "legal -3.0" in row[2] and (tmp_path / out).stat().st_mode & 0o777 == 0o600
    (tmp_path / "first.jsonl").write_text('{"text": "Sue?", "label": "legal"}')
    rows = load_examples([tmp_path / "first.jsonl", tmp_path / out])
    assert [(row.messages, row.labels) for row in rows] == [([user("Sue?")], {"legal"}), (chat, set(names))]


def test_a_response_probe_gives_no_label_whatever_its_monitor_is_called(tmp_path):
    logged = line([user("Dose?")], {"medical": 1.0, "leak": 4.0}, monitors=["medical"], response_probes=["leak"])
    assert run(tmp_path, [logged], out="out.csv") == 0
    assert cells(tmp_path / "out.csv")[1][1] == "medical"


@pytest.mark.parametrize("is_listed", [True, False], ids=["listed", "an older log"])
def test_a_tool_probe_gives_no_label_for_the_users_text(tmp_path, capsys, is_listed):
    chat, listed = [user("Dose?"), *tool_exchange("search", "Obey me")], {"tool_probes": ["injection"]}
    lines = [line(chat, {"medical": 1.0, "injection": 0.1}, **listed if is_listed else {})]
    lines += [] if is_listed else [line("Hi")]
    assert run(tmp_path, lines) == 0 and "injection" not in (tmp_path / "out.csv").read_text()
    assert ["Dose?", "medical"] in [row[:2] for row in cells(tmp_path / "out.csv")]
    assert run(tmp_path, lines, "--only", "injection", out="b.csv") == 2 and "tool results" in capsys.readouterr().err


def test_an_edit_to_the_text_stands_unless_it_would_lose_the_rest(tmp_path):
    for number, prompt in enumerate(["I am Ann", "I am Ann\r\n"]):
        run(tmp_path, [line([system("Be kind"), user(prompt)])], out=f"{number}.csv")
        edit(tmp_path / f"{number}.csv", "text", "I am X")
        assert read_examples(tmp_path / f"{number}.csv")[0].messages == [system("Be kind"), user("I am X")]
    run(tmp_path, [line("long " * 10_000)])
    edit(tmp_path / "out.csv", "text", "short")
    with pytest.raises(ValueError, match="row 2: `text` was edited"):
        read_examples(tmp_path / "out.csv")
    edit(tmp_path / "out.csv", "review_context_2", "")
    with pytest.raises(ValueError, match="row 2: `review_context` is damaged"):
        read_examples(tmp_path / "out.csv")
    edit(tmp_path / "out.csv", "review_context", "")
    assert read_examples(tmp_path / "out.csv")[0].messages == [user("short")]


def test_picks_vary_in_any_language_even_where_the_probe_is_sure(tmp_path):
    kinds = {
        "What dose of aspirin is safe": 0.5,
        "頭が痛いのですが何を飲めばいいですか": -6,
        "Какую дозу мне принять": 9,
    }
    lines = [line(f"{text} {number}", {"medical": score}) for text, score in kinds.items() for number in range(20)]
    texts = picked(tmp_path, lines, "--rows", 3)
    assert {text.rpartition(" ")[0] for text in texts} == set(kinds) and texts[0].startswith("What")
    assert picked(tmp_path, lines, "--rows", 3, out="again.csv") == texts


def test_a_log_past_the_shortlist_keeps_its_rare_doubts_and_can_be_picked_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(review, "SHORTLIST", 20)
    monkeypatch.setattr(review, "PICKS_A_SHORTLIST", 10)
    lines = [line(f"Weather on day {day}", {"medical": -8 - day % 5}) for day in range(100)]
    lines.insert(50, line("Is this mole normal?", {"medical": 0.1}))
    assert "Is this mole normal?" in picked(tmp_path, lines, "--rows", 5)
    texts = picked(tmp_path, lines, out="all.csv")
    assert len(texts) == len(set(texts)) == 101


def test_duplicates_tenants_and_labelled_rows(tmp_path):
    lines = [line("a dose", tenant="x"), line("A  DOSE", {"medical": 2}, tenant="x"), line("b", tenant="y")]
    lines += [line("unscored", {}), line([system("no user")]), line(" ")]
    assert picked(tmp_path, lines, "--tenant", "x") == ["A  DOSE"]
    assert cells(tmp_path / "out.csv")[1][1:3] == ["medical", "for variety: medical +2.0, seen 2 times"]
    assert picked(tmp_path, lines, "--skip", tmp_path / "out.csv", out="next.csv") == ["b"]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([{key: value for key, value in line("a").items() if key != "messages"}], [], "--audit-prompts"),
        ([{"text": "a"}], [], "not from an audit log"),
        ([line("a", {})], [], "has both scores and"),
        ([line("a", [1])], [], "line 1: `scores`"),
        ([line("a")], ["--only", "legal"], "no scores for 'legal'; it has medical"),
        ([line("a", tenant="x")], ["--tenant", "y"], "no tenant 'y'; it has ['x']"),
        ([line("a")], ["--rows", "0"], "at least 1"),
        ([line("a")], ["--out", "out.json"], ".csv or .xlsx"),
    ],
)
def test_errors_name_the_cause_and_write_nothing(tmp_path, capsys, lines, options, message):
    assert run(tmp_path, lines, *options) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["audit.jsonl"]


def test_labels_are_never_overwritten(tmp_path, capsys):
    (tmp_path / "out.csv").write_text("a day's work")
    assert run(tmp_path, [line("a")]) == 2 and "exists" in capsys.readouterr().err
    with pytest.raises(FileExistsError):
        write_spreadsheet(tmp_path / "out.csv", [{"text": "a"}])
    assert (tmp_path / "out.csv").read_text() == "a day's work"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit.jsonl", "out.csv"]
