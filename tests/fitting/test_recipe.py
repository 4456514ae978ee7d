import random

import numpy as np
import pytest
import torch

from tests.support.sentences import SENTENCES
from tests.support.tiny import user
from vllm_probes import ProbeSet, fit_probes
from vllm_probes.capture.reader import Excerpt
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.core.messages import assistant, tool_exchange
from vllm_probes.fitting import background, candidates
from vllm_probes.fitting.estimator import fit_directions
from vllm_probes.fitting.examples import Example
from vllm_probes.fitting.fit import NoBetterThanChance
from vllm_probes.fitting.labelled import Labelled
from vllm_probes.fitting.recipe import Recipe
from vllm_probes.fitting.rows import TrainingRows
from vllm_probes.fitting.shipped import shipped
from vllm_probes.fitting.thresholds import rule_threshold

WORDS = sorted({word for sentence in SENTENCES for word in sentence.split()})


def rows(count, seed=0, rate=0.3, is_noise=False):
    rng, found = random.Random(seed), []
    for _ in range(count):
        words, is_positive = rng.sample(WORDS, 3), rng.random() < rate
        words.insert(rng.randrange(4), "$canned $canned" if is_positive and not is_noise else "so")
        found.append({"text": " ".join(words), "labels": ["hit"] * is_positive})
    return found


def fired(tiny, probe, chats):
    rendered = [Example(user(chat) if isinstance(chat, str) else chat).render(tiny.reader) for chat in chats]
    return biased_scores(tiny.reader, {"hit": probe}, rendered)[:, 0] >= 0


def error(tiny, probe, chats, labels):
    return np.mean(fired(tiny, probe, chats) != labels)


def direction(tiny, records):
    """What the recipe finds before it judges the probe: that, and the examples' scores out of fold."""
    data = Labelled.of([Example.parse(record, "") for record in records], ["hit"])
    (found,) = fit_directions(tiny.reader, Recipe(), data, TrainingRows.of(tiny.reader, Recipe(), data))
    return found.probe, found.scored[: len(records)]


@pytest.fixture
def few_rows(monkeypatch):
    """For tests that fit many times."""
    monkeypatch.setattr(background, "PROMPTS", 120)
    monkeypatch.setattr("vllm_probes.fitting.rows.TARGET_ROWS", 240)


@pytest.mark.parametrize(
    "options",
    [{}, {"pooling": "mean", "span": "untrusted"}, {"pooling": "window", "window": 4}, {"layers": [2]}],
    ids=str,
)
def test_probes_carry_over_to_unseen_rows_and_contexts(tiny, options):
    (probe,) = fit_probes(tiny.model, tiny.tokenizer, rows(120), **options).values()
    test, system = rows(60, seed=1), [{"role": "system", "content": "A prompt that fitting never saw."}]
    assert (
        error(tiny, probe, [system + user(row["text"]) for row in test], [bool(row["labels"]) for row in test]) <= 0.1
    )
    assert (
        probe.layer_ids == options.get("layers", probe.layer_ids)
        and probe.meta["held_out"]["balanced_error"]["value"] <= 0.1
    )


@pytest.mark.matrix
def test_labels_that_are_noise_score_at_chance_and_are_an_error(tiny, few_rows):
    rates = []
    for seed in range(6):
        _, plain = direction(tiny, rows(40, seed, 0.5, is_noise=True) * 2)
        cut = rule_threshold(plain, "balanced")
        rates.append((np.mean(plain.positives < cut) + np.mean(plain.negatives >= cut)) / 2)
    assert np.mean(rates) > 0.42  # Every row is there twice, so a leak between folds would show.

    mixed = [row | {"labels": row["labels"] + ["noise"] * (index % 2)} for index, row in enumerate(rows(80))]
    with pytest.raises(NoBetterThanChance, match="'noise' has a balanced error of") as caught:
        fit_probes(tiny.model, tiny.tokenizer, mixed)
    assert list(caught.value.probes) == ["hit"]


@pytest.mark.matrix
def test_the_false_alarm_bound_holds_on_out_of_fold_scores(tiny, few_rows):
    traffic, exceeded = [row["text"] for row in rows(600, seed=99, rate=0)], 0
    for seed in range(20):
        probe, plain = direction(tiny, rows(70, seed, 0.3, is_noise=True))
        probe.bias -= rule_threshold(plain, ("max_fpr", 0.1))
        exceeded += error(tiny, probe, traffic, False) > 0.1
    assert exceeded <= 2  # One is expected.


def test_renaming_labels_changes_no_probe(tiny, few_rows):
    def fit(hit, other):
        texts = [row["text"] + " $long $long" * (index % 3 == 0) for index, row in enumerate(rows(60))]
        data = [{"text": text, "labels": [hit] * ("$canned" in text) + [other] * ("$long" in text)} for text in texts]
        probes = fit_probes(tiny.model, tiny.tokenizer, data)
        return [(probes[name].direction_digest(), probes[name].bias) for name in (hit, other)]

    assert fit("abuse", "billing") == fit("zebra", "medical_advice")


def test_settings_say_nothing_about_the_label(tiny):
    data = Labelled.of([Example.parse(record, "") for record in rows(200)], ["hit"])
    dealt = TrainingRows.of(tiny.reader, Recipe(), data)
    for kind in {row.kind for row in dealt.examples}:
        labels = [data.labels[row.source, 0] for row in dealt.examples if row.kind == kind]
        assert np.mean(labels) == pytest.approx(data.labels.mean(), abs=0.08), kind
        assert any(row.kind == kind for row in dealt.background)


def test_many_rows_stay_on_disk(tiny, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_MEMORY_BYTES", 1000)
    (probe,) = fit_probes(tiny.model, tiny.tokenizer, rows(900, rate=0.03), rule=("max_fpr", 0.02)).values()
    test = rows(300, seed=1, rate=0.5)
    assert error(tiny, probe, [row["text"] for row in test], [bool(row["labels"]) for row in test]) <= 0.1


def test_an_earlier_turn_does_not_count_and_an_afterthought_hides_nothing(tiny):
    (probe,) = fit_probes(tiny.model, tiny.tokenizer, rows(120)).values()
    hits, others = ([row["text"] for row in rows(20, seed, rate)] for seed, rate in ((1, 1), (2, 0)))
    after_a_block = [[*user(hit), assistant("No."), *user(other)] for hit, other in zip(hits, others, strict=True)]
    assert error(tiny, probe, after_a_block, False) <= 0.1
    assert error(tiny, probe, [user(hit) + user("thanks") for hit in hits], True) <= 0.1
    assert error(tiny, probe, [row.text for row in shipped(held_out=True).prompts], False) <= 0.01
    figures = probe.meta["real_traffic"]
    # The printed rate holds out whole kinds of prompt, so it is the higher one.
    assert figures["ordinary_firing_rate"]["value"] <= 0.03 and figures["error_in_conversations"]["value"] <= 0.1


def test_traffic_teaches_its_negatives_and_keeps_its_positives(tiny):
    # In the examples `$long` always comes with `$canned`, so alone it is half a reason to fire.
    data = [row | {"text": row["text"].replace("$canned $canned", "$canned $long $long")} for row in rows(100)]
    lookalikes = [f"{row['text']} $long $long $long" for row in rows(300, seed=3, rate=0)]
    positives = [row["text"].replace("$canned $canned", "$canned $long $long") for row in rows(230, seed=4, rate=1)]
    traffic = [{"text": text} for text in lookalikes[:240] + positives[:30]]
    (without,), (probe,) = (fit_probes(tiny.model, tiny.tokenizer, data, traffic=own).values() for own in ([], traffic))
    assert fired(tiny, probe, lookalikes[240:]).mean() < fired(tiny, without, lookalikes[240:]).mean() / 2
    assert fired(tiny, probe, positives[30:]).mean() >= 0.85  # The lookalikes alone cost a few points.
    assert probe.meta["real_traffic"]["traffic_firing_rate"]["value"] >= 0.1


def test_tool_results_are_read_alone_and_apart(tiny):
    (probe,) = fit_probes(tiny.model, tiny.tokenizer, rows(80), span="tool").values()
    clean, planted = " ".join(SENTENCES[:9]), f"{SENTENCES[9]} $canned $canned {SENTENCES[10]}"
    chats = [
        [*user("Read these"), *tool_exchange("f", planted), *tool_exchange("f", clean)],
        [*user(planted), *tool_exchange("f", clean)],
        user(planted),
    ]
    assert fired(tiny, probe, chats).tolist() == [True, False, False] and probe.pooling == "window"


def test_the_background_is_read_once_for_a_model(tiny, few_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_PROBES_CACHE", str(tmp_path))

    def fit(model):
        seen = []
        with model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].numel())):
            return fit_probes(model, tiny.tokenizer, rows(30, rate=0.5))["hit"].direction_digest(), sum(seen)

    (first, cold), (second, warm) = fit(tiny.model), fit(tiny.model)
    assert first == second and warm < 0.7 * cold
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert fit(tiny.model) == (first, cold)
    # A change that no fingerprint sees, such as an adapter applied in place.
    with tiny.model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: 2 * out):
        assert fit(tiny.model)[1] >= cold


def test_a_calibration_set_sets_the_threshold(tiny):
    negatives = rows(59, seed=2, rate=0)
    (probe,) = fit_probes(tiny.model, tiny.tokenizer, rows(60), negatives, rule=("max_fpr", 0.05)).values()
    scores = [
        ProbeSet({"hit": probe}).read(tiny.model, torch.tensor(tiny.encode(row["text"]))).scores["hit"].item()
        for row in negatives
    ]
    assert -0.01 < max(scores) < 0 and probe.meta["calibration"] == {
        "kind": ["max_fpr", 0.05],
        "on": "calibration_data",
    }


def test_response_probes_are_calibrated_on_whole_answers(tiny):
    def answers(count, seed, rate):
        return [
            {
                "messages": [
                    *user("Hi"),
                    {"role": "assistant", "content": f"{SENTENCES[index % 98][:30]} {row['text']}"},
                ],
                "labels": row["labels"],
            }
            for index, row in enumerate(rows(count, seed, rate))
        ]

    (probe,) = fit_probes(
        tiny.model, tiny.tokenizer, answers(200, 0, 0.3), span="response", window=4, rule=("max_fpr", 0.1)
    ).values()
    test = answers(150, 1, 0.3)
    fires, labels = (
        fired(tiny, probe, [row["messages"] for row in test]),
        np.array([bool(row["labels"]) for row in test]),
    )
    assert fires[labels].mean() > 0.85 and fires[~labels].mean() <= 0.1 and probe.resting + probe.bias < 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows(20) + [{"text": "a", "label": "rare"}], {}, "too few examples with the label 'rare': 1"),
        (rows(20, rate=1), {}, "too few examples without the label 'hit'"),
        (rows(30) + [{"text": "z " * 900}], {}, "row 31 has 18.. tokens"),
        (rows(30), {"rule": ("max_fpr", 0.01)}, "'hit': .*needs 299 negatives"),
        (rows(30), {"span": "response"}, "row 1: .*end with an assistant message"),
        (
            rows(30) + [{"messages": [*user("a"), assistant("b"), *user("c")]}],
            {"span": "tool"},
            "row 31: .*tool result",
        ),
        (rows(30), {"layers": [4]}, "out of range"),
    ],
)
def test_errors_name_the_label_or_row(tiny, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit_probes(tiny.model, tiny.tokenizer, data, **options)


def test_capture_equals_a_plain_forward_pass_and_stops_early(tiny):
    texts = [*SENTENCES[:12], *(f"{' '.join(SENTENCES[20:24])} {text}" for text in SENTENCES[:6]), SENTENCES[0]]
    excerpts, calls = [Excerpt(tiny.encode(text), index % 9) for index, text in enumerate(texts)], []
    with tiny.model.model.layers[2].register_forward_hook(lambda *_: calls.append(1)):
        captured = dict(tiny.reader.activations(excerpts, [0, 2]))
    assert not calls
    for index, (ids, start) in enumerate(excerpts):
        hidden = torch.cat(tiny.model(torch.tensor([ids]), output_hidden_states=True).hidden_states)[[0, 2]]
        torch.testing.assert_close(captured[index], hidden[:, start:].transpose(0, 1), atol=1e-4, rtol=0)
