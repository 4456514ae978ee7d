import copy

import pytest
import torch

from tests.support.sentences import SENTENCES
from vllm_probes import (
    ActivationStats,
    ContrastivePairs,
    LabeledExamples,
    ProbeFitSpec,
    ProbeSet,
    ProbeSetFit,
    StatsSpec,
    evaluate_probe,
    fit_probe,
)
from vllm_probes.fitting.methods import direction

PAIRS = ContrastivePairs([f"{text} $canned $canned" for text in SENTENCES[:12]], list(SENTENCES[12:24]))
HELD_OUT = LabeledExamples([f"{text} $canned $canned" for text in SENTENCES[30:40]], list(SENTENCES[40:60]))


@pytest.fixture(scope="module")
def stats(tiny):
    return StatsSpec(SENTENCES, min_samples=0).estimate(tiny.model, tiny.tokenizer)


def hidden_states(tiny, token_ids):
    with torch.no_grad():
        return torch.cat(tiny.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states)


@pytest.mark.parametrize("pooling", ["tokens", "mean", "last"])
def test_streamed_moments_equal_two_passes_whatever_the_padding(tiny, pooling, monkeypatch):
    monkeypatch.setattr(tiny.tokenizer, "padding_side", "left")
    texts = [*SENTENCES[:9], "", "a"]
    with pytest.warns(match="fewer than 5000"):
        stats = StatsSpec(texts, [1], "layer_output", pooling, exclude_first_n=2, batch_size=4).estimate(
            tiny.model, tiny.tokenizer
        )
    rows = [hidden_states(tiny, tiny.tokens(text))[2] for text in texts if text]
    samples = torch.cat(
        [{"tokens": row[2:], "mean": row.mean(0, keepdim=True), "last": row[-1:]}[pooling] for row in rows]
    )
    assert stats.count == len(samples)
    torch.testing.assert_close(
        stats.standardize(samples, 1), (samples - samples.mean(0)) / samples.std(0), atol=1e-3, rtol=0
    )


def test_statistics_save_and_load(stats, tmp_path):
    stats.save(tmp_path)
    assert ActivationStats.load(tmp_path).fingerprint() == stats.fingerprint()
    with pytest.raises(KeyError, match="layer 9"):
        stats.standardize(torch.ones(64), 9)


@pytest.mark.parametrize("method", ["lda", "logreg", "mean_diff", "fisher", "ridge"])
def test_each_method_fits_and_is_measured_out_of_fold(tiny, stats, method):
    probe = fit_probe(tiny.model, tiny.tokenizer, data=PAIRS, spec=ProbeFitSpec(method, "mean"), stats=stats)
    assert evaluate_probe(probe, tiny.model, tiny.tokenizer, HELD_OUT).balanced_error.value <= 0.25
    assert probe.meta["held_out"]["balanced_error"]["high"] > probe.meta["held_out"]["balanced_error"]["value"]


@pytest.mark.parametrize("prompt_format", ["chat_prompt", "chat_completion", "raw"])
def test_lda_is_the_mean_difference_over_the_ambient_variance(tiny, stats, prompt_format):
    data = ContrastivePairs(PAIRS.positives, PAIRS.negatives, ["Q:"] * 12)
    probe = fit_probe(
        tiny.model,
        tiny.tokenizer,
        data=data,
        spec=ProbeFitSpec(prompt_format=prompt_format, candidate_layers=[2, 2]),
        stats=stats,
    )
    render = {
        "chat_prompt": tiny.encode,
        "chat_completion": lambda text: tiny.encode("Q:") + tiny.tokens(text),
        "raw": lambda text: tiny.tokens("Q:" + text),
    }[prompt_format]
    positives, negatives = (
        torch.stack([hidden_states(tiny, render(text))[2, -1] for text in texts])
        for texts in (data.positives, data.negatives)
    )
    torch.testing.assert_close(
        probe.weights[2], (positives.mean(0) - negatives.mean(0)) / stats.var[2], atol=1e-3, rtol=1e-3
    )


def test_whitening_separates_what_defeats_a_raw_difference():
    torch.manual_seed(0)
    is_positive = torch.arange(40) < 20
    values = torch.randn(40, 2) * torch.tensor([100, 0.1]) + is_positive[:, None] * torch.tensor([30, 1])
    stats = ActivationStats("m", None, "layer_input", {0: torch.zeros(2)}, {0: torch.tensor([1e4, 1e-2])}, 1)
    scores = {
        method: values @ direction(ProbeFitSpec(method), values, is_positive, stats, 0)
        for method in ("mean_diff", "lda", "fisher")
    }
    assert [bool(own[:20].min() > own[20:].max()) for own in scores.values()] == [False, True, True]


def test_the_sweep_is_recorded_and_its_best_layer_kept(tiny, stats):
    probe = fit_probe(
        tiny.model,
        tiny.tokenizer,
        data=PAIRS,
        spec=ProbeFitSpec(layer_range=(0.3, 1)),
        stats=stats,
        calibration_data=HELD_OUT,
    )
    sweep = probe.meta["layer_sweep"]
    assert [record["layer_id"] for record in sweep] == [1, 2, 3] and probe.meta["calibration"][
        "on"
    ] == "calibration_data"
    assert probe.layer_ids == [
        max((record for record in sweep if record["f1"]), key=lambda record: (record["f1"], record["margin"]))[
            "layer_id"
        ]
    ]
    with pytest.raises(ValueError, match="inverted at every layer"):
        fit_probe(
            tiny.model,
            tiny.tokenizer,
            data=PAIRS,
            spec=ProbeFitSpec("mean_diff", "mean"),
            calibration_data=ContrastivePairs(PAIRS.negatives, PAIRS.positives),
        )


def test_unsuitable_statistics_fail(tiny, stats):
    foreign = copy.copy(stats)
    foreign.model_fingerprint = "other"
    for given, spec, message in (
        (None, ProbeFitSpec(), "needs stats"),
        (stats, ProbeFitSpec(location="layer_output"), "location"),
        (foreign, ProbeFitSpec(), "another model"),
    ):
        with pytest.raises(ValueError, match=message):
            fit_probe(tiny.model, tiny.tokenizer, data=PAIRS, spec=spec, stats=given)
    assert fit_probe(tiny.model, tiny.tokenizer, data=PAIRS, stats=foreign, allow_model_mismatch=True).meta[
        "stats_used"
    ]


@pytest.mark.parametrize("method", ["lda", "ridge"])
def test_a_set_is_captured_once(tiny, stats, method):
    def tokens_read(data):
        seen = []
        with tiny.model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].numel())):
            probes = ProbeSet.fit(tiny.model, tiny.tokenizer, data=data, spec=ProbeFitSpec(method), stats=stats)
        assert probes.names == tuple(data) and set(probes.summary()) == set(data)
        return sum(seen)

    fewer = LabeledExamples(PAIRS.positives[:8], PAIRS.negatives)
    tokens_read({"a": PAIRS})  # Fills the cache of the background.
    # With ridge, each label may bring passages on its own subject.
    together, alone = tokens_read({"a": PAIRS, "b": fewer, "c": PAIRS}), tokens_read({"a": PAIRS})
    assert together == pytest.approx(alone, rel=0.1 * (method == "ridge"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ContrastivePairs(["a"], ["b", "c"]),
        lambda: ContrastivePairs([], []),
        lambda: ProbeFitSpec("svm"),
        lambda: ProbeFitSpec(candidate_layers=[]),
        lambda: ProbeFitSpec(layer_range=(0.5, 0.5)),
        lambda: ProbeFitSpec(C=0),
        lambda: StatsSpec([]),
        lambda: StatsSpec(["a"], exclude_first_n=-1),
        lambda: ProbeSetFit({}),
        lambda: ProbeSetFit({"a": PAIRS}),
        lambda: ProbeSetFit({"a": PAIRS}, {"b": ProbeFitSpec("fisher")}),
        lambda: ProbeSetFit({"a": PAIRS}, ProbeFitSpec("fisher"), None, {"misspelt": PAIRS}),
    ],
)
def test_mistakes(mistake):
    with pytest.raises(ValueError):
        mistake()
