import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.test_review import line as logged
from tests.fitting.test_recipe import rows
from tests.support.engines import needs_gpus
from vllm_probes import Probe
from vllm_probes.cli.launch import COMMAND
from vllm_probes.cli.main import main


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    assert (
        main(
            [
                "fit",
                "--model",
                tiny.path,
                "--data",
                str(write(folder / "fit.jsonl", rows(100))),
                "--out",
                str(folder / "probes"),
            ]
        )
        == 0
    )
    write(folder / "test.jsonl", rows(80, seed=1))
    return folder


@pytest.fixture
def run(tiny, fitted, tmp_path, monkeypatch, capsys):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        name, *rest = command.split()
        code = main([name, *(["--model", tiny.path] if name != "check" else []), *rest])
        output = capsys.readouterr()
        assert code == status, output.err
        return output

    return run


POLICY = "--policy probes/policy.yaml"


def scores(output):
    return [json.loads(line)["scores"]["hit"] for line in output.out.splitlines()]


def test_the_starter_policy_scores_rows_in_order(run):
    lines = [json.loads(line) for line in run(f"score {POLICY} --data test.jsonl").out.splitlines()]
    assert all(set(line) == {"route", "scores"} for line in lines)
    assert (
        sum((line["route"] == "hit") == bool(row["labels"]) for line, row in zip(lines, rows(80, seed=1), strict=True))
        >= 74
    )


def test_fit_leaves_other_probes_and_the_policy_alone(run, tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "probes").rglob("*.*")}
    write(tmp_path / "more.jsonl", [row | {"labels": ["Other"] * len(row["labels"])} for row in rows(40)])
    (tmp_path / "contexts.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    notes = run(
        "fit --data more.jsonl --calibration fit.jsonl --out probes "
        "--system-prompt Hello --contexts contexts.jsonl --pooling mean --layers 1,3"
    ).err
    assert "40 rows: Other" in notes and "leaving out 40 calibration rows" in notes and "95% intervals" in notes
    assert {path: path.read_bytes() for path in before} == before
    assert (Probe.load("probes/Other").pooling, Probe.load("probes/Other").layer_ids) == ("mean", [1, 3])


def test_explain(run, tmp_path):
    write(tmp_path / "one.jsonl", [{"text": "The wind picked up after lunch $canned $canned and blew the tent flat"}])
    (tmp_path / "p.yaml").write_text(
        "probes: probes\nroutes: [{name: a, when: not hit}, {name: "
        "b, when: hit}, {name: c, when: hit}]\noffset: {hit: 9}"
    )
    line = json.loads(run("score --policy p.yaml --data one.jsonl --explain").out)
    found, reasons = line["explain"]["probes"]["hit"], line["explain"]["routes"]
    assert found["margin"] == line["scores"]["hit"] and "$canned" in found["passages"][0]["text"]
    assert [reason["matched"] for reason in reasons] == [False, True, True] and "b comes first" in reasons[2]["why"]


def test_eval_agrees_with_score_and_gates_ci(run, tmp_path):
    fired, labels = (
        [score >= 0 for score in scores(run(f"score {POLICY} --data test.jsonl"))],
        [bool(row["labels"]) for row in rows(80, seed=1)],
    )
    (tmp_path / "before.json").write_text(run(f"eval {POLICY} --data test.jsonl --json --fail-under 0.8").out)
    accuracy = json.loads((tmp_path / "before.json").read_text())["route_accuracy"]
    assert accuracy["low"] < accuracy["value"] == sum(map(bool.__eq__, fired, labels)) / 80

    (tmp_path / "all.yaml").write_text("probes: probes\nroutes: [{name: hit, when: hit}]\noffset: {hit: 1000}")
    for baseline in ("before.json", "probes/policy.yaml"):
        output = run(f"eval --policy all.yaml --data test.jsonl --baseline {baseline} --fail-under 80%", status=1)
        assert (
            f"{fired.count(False)} decisions flipped" in output.out
            and "balanced accuracy of 'hit' is 50.0%" in output.err
        )
    assert "100 rows are shared" in run(f"eval {POLICY} --data fit.jsonl").err


def test_the_report_is_self_contained_and_keeps_text_as_text(run, tmp_path):
    write(tmp_path / "odd.jsonl", [*rows(30, seed=1), {"text": "<script>alert(1)</script>", "labels": ["hit"]}])
    summary = json.loads(run(f"eval {POLICY} --data odd.jsonl --json --report out/report.html").out)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http:" not in page and "https:" not in page
    assert all(
        part in page for part in (summary["policy"], summary["data"], "data:image/svg+xml", "Confusion", "Sign-off")
    )


def test_calibrate_moves_only_the_threshold(run, tmp_path):
    before = Probe.load("probes/hit")
    write(tmp_path / "traffic.jsonl", [{"text": row["text"]} for row in rows(59, seed=3, rate=0)])
    assert "--max-fpr" in run("calibrate --probes probes --data traffic.jsonl", status=2).err
    assert "never saw" in run("calibrate --probes probes --data fit.jsonl", status=2).err
    run(f"calibrate {POLICY} --data traffic.jsonl --max-fpr 0.05")
    assert -0.01 < max(scores(run(f"score {POLICY} --data traffic.jsonl"))) < 0
    run("calibrate --probes probes --data test.jsonl --only hit")
    after = Probe.load("probes/hit")
    assert (
        after.direction_digest() == before.direction_digest()
        and after.bias != before.bias
        and after.meta["canaries"] == before.meta["canaries"]
    )


def test_calibrate_never_quietly_switches_a_guard_off(run, tmp_path):
    write(tmp_path / "traffic.jsonl", [{"text": row["text"]} for row in rows(200, seed=3, rate=0.15)])
    before, command = (tmp_path / "probes/hit/probe.json").read_bytes(), f"calibrate {POLICY} --data traffic.jsonl"
    notes = run(f"{command} --max-fpr 0.05", status=2).err
    assert re.search(r"recall from \d+% to \d+%.*nothing was changed: 'hit' would lose \d+ points", notes, re.S)
    assert (tmp_path / "probes/hit/probe.json").read_bytes() == before
    run(f"{command} --max-fpr 0.05 {re.search('--max-recall-loss .*%', notes)[0]}")
    assert Probe.load("probes/hit").bias < json.loads(before)["bias"]

    older = json.loads(before)
    del older["meta"]["kept_scores"]
    (tmp_path / "probes/hit/probe.json").write_text(json.dumps(older))
    assert "keeps no scores" in run(f"{command} --max-fpr 0.05", status=2).err


def test_a_probe_at_chance_is_an_error_and_is_not_saved(run, tmp_path):
    write(tmp_path / "noise.jsonl", rows(60, rate=0.5, is_noise=True))
    notes = run("fit --data noise.jsonl --out noise", status=2).err
    assert "no better than chance" in notes and "Saved" not in notes and not (tmp_path / "noise").exists()


def test_eval_and_the_report_show_real_traffic(run, tmp_path):
    found = json.loads(run(f"eval {POLICY} --data test.jsonl --json --report report.html").out)["probes"]["hit"]
    assert found["ordinary_firing_rate"]["value"] <= 0.01 and found["error_in_conversations"]["value"] <= 0.1
    assert 0 <= found["error_in_wrappers"]["value"] <= 0.5
    assert "ordinary prompts that it was not fitted on" in (tmp_path / "report.html").read_text()
    assert "fires on ordinary prompts" in run(f"eval {POLICY} --data test.jsonl").out


def test_a_vector_is_the_raw_mean_difference(tiny, run):
    run("vector --data fit.jsonl --layers 2 --out v.safetensors")
    means = {True: [], False: []}
    for row in rows(100):
        token_ids, spans = tiny.reader.renderer.parse(tiny.encode(row["text"]))
        ((start, end),) = spans.ranges("last_user")
        means[bool(row["labels"])].append(
            tiny.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[2][0, start:end].mean(0)
        )
    torch.testing.assert_close(
        load_file("v.safetensors"),
        {"2": torch.stack(means[True]).mean(0) - torch.stack(means[False]).mean(0)},
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("command", [f"score {POLICY}", f"eval {POLICY}", "calibrate --probes probes"])
def test_every_command_checks_provenance(run, tmp_path, command):
    (tmp_path / "other.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    )
    assert "differs in chat template" in run(f"{command} --data test.jsonl --chat-template other.jinja", status=2).err


def test_check_needs_neither_a_model_nor_torch(run, tmp_path):
    (tmp_path / "p.yaml").write_text(
        "probes: probes\nroutes: [{name: a, when: hit, respond: No.}, {name: b, when: hit}]"
    )
    code = (
        "import sys; from vllm_probes.cli.main import main; "
        "main(['check', 'p.yaml']); assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert (
        "route a: if hit, respond 'No.'" in printed and "route b can never match" in printed and "digest: " in printed
    )
    assert run("check absent.yaml", status=2).err.count("\n") == 1


@pytest.mark.matrix
@needs_gpus(2)
def test_vllm_as_the_fitting_engine(tiny, run, tmp_path):
    def vllm(command, *more):
        flags = ["--model", tiny.path, "--engine", "vllm", "--max-num-seqs", "16", *more]
        return subprocess.run(
            [*COMMAND, *command.split(), *flags], stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    expected = scores(run(f"score {POLICY} --data test.jsonl"))
    vllm("fit --data fit.jsonl --out again", "--tensor-parallel-size", "2", "--max-num-batched-tokens", "384")
    # The solver takes a fixed number of steps, and so carries on a difference in the activations' last bit.
    assert scores(run("score --policy again/policy.yaml --data test.jsonl")) == pytest.approx(expected, abs=0.25)
    lines = vllm(f"score {POLICY} --data test.jsonl", "--data-parallel-size", "2", "--max-num-batched-tokens", "96")
    assert [json.loads(line)["scores"]["hit"] for line in lines.splitlines()] == pytest.approx(expected, abs=1e-3)


def test_a_response_probe_never_replaces_a_prompt_probe(run, tmp_path):
    before = (tmp_path / "probes/hit/probe.json").read_bytes()
    answers = [
        {
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": row["text"]}],
            "labels": row["labels"],
        }
        for row in rows(40)
    ]
    write(tmp_path / "answers.jsonl", answers)
    assert "hit reads prompts" in run("fit --on response --data answers.jsonl --out probes", status=2).err
    assert (tmp_path / "probes/hit/probe.json").read_bytes() == before


def test_eval_shows_bands_slices_and_what_a_change_fixed_and_broke(run, tmp_path):
    labelled = [row | {"source": ["web", "app"][index % 2]} for index, row in enumerate(rows(80, seed=1))]
    write(tmp_path / "sourced.jsonl", labelled)
    found = scores(run(f"score {POLICY} --data sourced.jsonl"))
    (tmp_path / "tiers.yaml").write_text(
        "probes: probes\nroutes: [{name: a, when: hit > 2}, {name: b, when: hit > -2}]"
    )
    summary = json.loads(run("eval --policy tiers.yaml --data sourced.jsonl --by source --json --report r.html").out)
    bands = [sum(low < score <= high for score in found) for low, high in ((2, 1e9), (-2, 2), (-1e9, -2))]
    assert [band["rows"] for band in summary["probes"]["hit"]["bands"]] == bands
    assert {name: own["rows"] for name, own in summary["slices"]["source"].items()} == {"web": 40, "app": 40}
    assert "hit &gt; 2" in (tmp_path / "r.html").read_text()

    (tmp_path / "all.yaml").write_text("probes: probes\nroutes: [{name: hit, when: hit}]\noffset: {hit: 1000}")
    quiet = [bool(row["labels"]) for row, score in zip(labelled, found, strict=True) if score < 0]
    printed = run("eval --policy all.yaml --data sourced.jsonl --baseline probes/policy.yaml").out
    assert f"{quiet.count(True)} fixed, {quiet.count(False)} broken" in printed


def test_tenants_and_sticky_routes_show_offline(run, tmp_path):
    (tmp_path / "clinic.yaml").write_text("routes: [{name: held, when: hit > 0.5, suffix: ' Bye.', sticky: true}]")
    (tmp_path / "p.yaml").write_text("probes: probes\ntenants: {policies: {clinic: clinic.yaml}}")
    assert "  route held: if hit > 0.5, suffix ' Bye.', sticky" in run("check p.yaml").out
    turns = [("user", "a $canned $canned b"), ("assistant", "No."), ("user", "The wind picked up after lunch")]
    write(tmp_path / "one.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    line = json.loads(run("score --policy p.yaml --tenant clinic --data one.jsonl").out)
    assert (line["route"], line["sticky"]) == ("held", True) and line["scores"]["hit"] < 0
    assert json.loads(run("score --policy p.yaml --data one.jsonl").out)["route"] is None


def test_unlabelled_rows_and_logged_decisions_are_no_truth(run, tmp_path):
    (tmp_path / "all.yaml").write_text("probes: probes\nroutes: [{name: hit, when: hit}]\noffset: {hit: 1000}")
    text = "The wind picked up after lunch"
    write(tmp_path / "audit.jsonl", [logged(text, {"hit": 1.0}, route="hit")])  # A false alarm, since cured.
    write(tmp_path / "plain.jsonl", [{"text": text}])
    for command in (
        "eval --policy all.yaml --data audit.jsonl --baseline probes/policy.yaml",
        "eval --policy all.yaml --data plain.jsonl --baseline probes/policy.yaml",
        f"eval {POLICY} --data audit.jsonl",
    ):
        summary = json.loads(run(f"{command} --json --report r.html").out)
        assert [flip["change"] for flip in summary["flipped"]] == ["changed"] and summary["route_accuracy"] is None
        assert "0 fixed, 0 broken, 1 changed" in run(command).out
    assert "no `labels` or `route`" in run(f"eval {POLICY} --data plain.jsonl", status=2).err


def test_a_row_whose_route_is_still_wrong_is_not_fixed(run, tmp_path):
    write(tmp_path / "one.jsonl", [{"text": "The wind picked up after lunch", "labels": ["hit"], "route": "sure"}])
    routes = "probes: probes\nroutes: [{name: sure, when: hit > 500}, {name: hit, when: hit}]"
    for name, offset in (("missed", 0), ("unsure", 100), ("sure", 1000)):
        (tmp_path / f"{name}.yaml").write_text(f"{routes}\noffset: {{hit: {offset}}}")
    for old, new, change in (
        ("missed", "unsure", "changed"),
        ("unsure", "sure", "fixed"),
        ("sure", "unsure", "broken"),
    ):
        summary = json.loads(run(f"eval --policy {new}.yaml --baseline {old}.yaml --data one.jsonl --json").out)
        assert [flip["change"] for flip in summary["flipped"]] == [change]


def test_only_a_row_of_text_stands_for_a_tools_result(tiny, run, tmp_path):
    tiny.probes["tool_window"].save(tmp_path / "tools" / "tool_window")
    (tmp_path / "p.yaml").write_text("probes: tools")
    write(tmp_path / "two.jsonl", [{"text": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}])
    lines = run("score --policy p.yaml --data two.jsonl").out.splitlines()
    assert [list(json.loads(line)["scores"]) for line in lines] == [["tool_window"], []]
