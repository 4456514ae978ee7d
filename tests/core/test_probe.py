import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from vllm_probes import Probe
from vllm_probes.core.columns import Columns
from vllm_probes.core.files import write_files
from vllm_probes.core.pooling import score_tokens
from vllm_probes.core.readout import Readout
from vllm_probes.core.spans import Content, Spans
from vllm_probes.core.storage import probe_files


def probe(**changes):
    fields = {"model_type": "llama", "location": "layer_input", "pooling": "last", "layer_ids": [1, 2], "bias": -3}
    return Probe(**fields | {"weights": {1: torch.tensor([1.0, 0]), 2: [[0, 2]], 9: [5, 5]}} | changes)


def test_layers_add_up_with_one_bias_and_zero_fires():
    features = {1: torch.tensor([[1.0, 9], [0.5, 9]]), 2: torch.tensor([[9.0, 1], [9, 1]])}
    assert probe().decision_function(features).tolist() == [0, -0.5]
    assert probe().predict(features).tolist() == [True, False]
    assert probe().decision_function({1: torch.ones(2), 2: torch.ones(2)}).tolist() == [0]


def test_bad_features_are_named():
    with pytest.raises(KeyError, match="layer 2"):
        probe().predict({1: torch.ones(2)})
    with pytest.raises(ValueError, match="width 3"):
        probe().predict({1: torch.ones(3), 2: torch.ones(3)})
    with pytest.raises(ValueError, match="not finite"):
        probe().predict({1: torch.ones(2), 2: torch.full((2,), torch.nan)})


@pytest.mark.parametrize(("pooling", "expected"), [("last", 2), ("mean", 3), ("window", 4), ("mean_last", 5)])
def test_pooling_skips_padding_on_either_side(pooling, expected):
    hidden = torch.tensor([[torch.nan, 1, 6, 2], [1, 6, 2, torch.nan]])[..., None]
    own = probe(pooling=pooling, layer_ids=[0], weights={0: [1] * (1 + (pooling == "mean_last"))}, bias=0, window=2)
    assert own.score_hidden({0: hidden}, ~hidden[..., 0].isnan()).tolist() == [expected] * 2


def test_a_fully_masked_row():
    hidden, mask = dict.fromkeys([1, 2], torch.ones(1, 3, 2)), torch.zeros(1, 3)
    assert probe(pooling="mean").score_hidden(hidden, mask).tolist() == [-3]
    with pytest.raises(ValueError, match="fully masked"):
        probe().score_hidden(hidden, mask)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"pooling": "max"}, "pooling"),
        ({"location": "mlp"}, "location"),
        ({"layer_ids": []}, "layer_ids"),
        ({"layer_ids": [1, 3]}, r"layers \[3\]"),
        ({"weights": {1: [1], 2: [1, 2]}}, "one width"),
        ({"weights": {1: [torch.inf], 2: [1]}}, "finite"),
        ({"bias": torch.nan}, "finite"),
    ],
)
def test_construction_validates(changes, named):
    with pytest.raises(ValueError, match=named):
        probe(**changes)


@pytest.mark.parametrize(
    ("changes", "version"), [({}, 1), ({"span": "response", "pooling": "window", "window": 3, "resting": -1.5}, 2)]
)
def test_saving_keeps_everything(tmp_path, changes, version):
    (saved := probe(meta={"a": [1]}, **changes)).save(tmp_path)
    loaded, hidden = Probe.load(tmp_path), dict.fromkeys([1, 2], torch.randn(2, 5, 2))
    assert torch.equal(loaded.score_hidden(hidden), saved.score_hidden(hidden))
    assert (loaded.meta, sorted(loaded.weights)) == ({"a": [1]}, [1, 2, 9])
    assert json.loads((tmp_path / "probe.json").read_text())["format_version"] == version


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"format_version": 1}, 2.5),
        ({"format_version": 2, "span": "untrusted", "pooling": "window", "window": 1, "resting": 0.0}, 3.5),
    ],
)
def test_each_stored_format_opens(tmp_path, extra, expected):
    record = {
        "polarity": "positives_high",
        "model_type": "llama",
        "location": "layer_output",
        "pooling": "mean",
        "layer_ids": [4],
    }
    (tmp_path / "probe.json").write_text(
        json.dumps(record | {"weight_layer_ids": [4], "bias": 0.5, "meta": {}} | extra)
    )
    save_file({"weights.4": torch.ones(1)}, tmp_path / "probe.safetensors")
    assert Probe.load(tmp_path).score_hidden({4: torch.tensor([[[1.0], [3.0]]])}).tolist() == [expected]


@pytest.mark.parametrize(
    ("extra", "expected", "digest"),
    [
        ({"pooling": "focus", "length_penalty": 0.0}, 1.0735636, "07c465116876"),
        ({"pooling": "window", "length_penalty": 0.5}, 1.8485918, "3a4bcf5714ae"),
    ],
)
def test_format_3_keeps_the_scores_and_digests_of_its_release(tmp_path, extra, expected, digest):
    record = {"format_version": 3, "polarity": "positives_high", "model_type": "llama", "location": "layer_input"}
    record |= {"layer_ids": [4], "weight_layer_ids": [4], "bias": 0.5, "span": "last_user", "window": 3, "resting": 0.0}
    (tmp_path / "probe.json").write_text(json.dumps(record | extra))
    save_file({"weights.4": torch.tensor([1.0, 0]), "focus.4": torch.tensor([0.0, 1])}, tmp_path / "probe.safetensors")
    loaded, places = Probe.load(tmp_path), torch.arange(70.0)
    hidden, columns = torch.stack([places.sin() + places / 50, 4 * (places / 9).cos()], 1), Columns([loaded])
    spans = Spans(70, [Content(2, 52), Content(56, 64)], handover=4)
    score = score_tokens(Readout.of({"": loaded}, columns), spans, hidden @ torch.tensor(columns.weights[0]))
    assert score == pytest.approx([expected], abs=1e-5) and loaded.direction_digest() == digest


def test_format_4_adds_the_headers_mean_to_the_best_window(tmp_path):
    shape = {"layer_ids": [0], "weights": {0: [1, 0]}, "focus": {0: [0, 1]}, "span": "last_user", "bias": 0}
    probe(pooling="focus", window=2, header=True, short_message=1, **shape).save(tmp_path)
    assert json.loads((tmp_path / "probe.json").read_text())["format_version"] == 4
    # Fifty pasted tokens that score 9, the user's own four, and a header of two.
    hidden = {0: torch.tensor([[[9.0, -30]] * 50 + [[1, 30], [2, 30], [4, 30], [0, 30], [10, 0], [20, 0]]])}
    loaded, is_header = Probe.load(tmp_path), torch.arange(56)[None] >= 54
    assert loaded.score_hidden(hidden, ~is_header, is_header).item() == pytest.approx(3 + 15, abs=1e-3)
    with pytest.raises(ValueError, match="header_mask"):
        loaded.score_hidden(hidden)


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 5},
        {"format_version": 4},
        {"format_version": 3},
        {"format_version": 2},
        {"polarity": "positives_low"},
        {"weight_layer_ids": [7]},
        {"bias": None},
    ],
)
def test_foreign_or_damaged_files_are_refused(tmp_path, change):
    probe().save(tmp_path)
    path = tmp_path / "probe.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match="probe.json"):
        Probe.load(tmp_path)


def test_a_failed_write_replaces_nothing(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(OSError):
        write_files({tmp_path / "kept": b"new", tmp_path / "kept" / "impossible": b""})
    assert [(path.name, path.read_text()) for path in Path(tmp_path).iterdir()] == [("kept", "old")]


def test_the_package_imports_neither_vllm_nor_transformers():
    code = (
        "import sys; from vllm_probes import Probe, Router, calibrate_bias; "
        "assert not {'vllm', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_save_that_is_killed_between_its_renames_leaves_a_whole_probe(tmp_path):
    old, new = (Probe("m", "layer_input", "mean", [0], {0: [value, 1.0]}, value) for value in (1.0, 2.0))
    old.save(tmp_path)
    first, content = next(iter(probe_files(new, tmp_path).items()))
    first.write_bytes(content)
    found = Probe.load(tmp_path)
    assert (found.weights[0][0], found.bias) == (2.0, 2.0)
