"""Fits probes on a Transformers model, with one capture for all of them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
import torch

from ..capture.reader import Excerpt, Reader
from ..capture.scoring import raw_scores
from ..capture.transformers_reader import TransformersReader
from ..core.calibration import Rule, describe_rule
from ..core.messages import Message, user
from ..core.probe import Probe
from ..core.rates import ErrorRates
from ..core.renderer import Rendered
from ..core.spec import POLARITY, tap_of
from ..core.verification import check_fingerprint, check_probes
from ..fitting.examples import Example, checked, read_examples, respell
from ..fitting.fit import fit_recipe, record_model
from ..fitting.labelled import Labelled
from ..fitting.methods import Features, ProbeFitSpec, out_of_fold, sweep
from ..fitting.mistakes import label_counts
from ..fitting.pairs import LabeledExamples
from ..fitting.recipe import Recipe, spread_layers
from ..fitting.statistics import ActivationStats

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger("vllm_probes")
Rows = str | Path | Iterable[dict[str, object]]


class RecipeOptions(TypedDict, total=False):
    span: str
    pooling: str
    window: int
    layers: list[int]
    rule: Rule
    contexts: list[list[Message]]


def fit_probes(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    data: Rows,
    calibration_data: Rows | None = None,
    traffic: Rows = (),
    **recipe: Unpack[RecipeOptions],
) -> dict[str, Probe]:
    """What `vllm-probes fit` does. Data is a file, or rows with `text` or `messages`, and `labels`.

    `traffic` is unlabelled rows. `recipe` takes span, pooling, window, layers, contexts, and a rule such as
    ("max_fpr", 0.01).
    """

    def examples_of(rows: Rows, names: Iterable[str] = ()) -> list[Example]:
        found = (
            read_examples(Path(rows))
            if isinstance(rows, str | Path)
            else [Example.parse(row, f"row {n}") for n, row in enumerate(rows, 1)]
        )
        return respell(found, names)[0]

    examples = examples_of(data)
    if not (names := list(label_counts(examples))):
        raise ValueError("the examples have no labels")
    calibration = None if calibration_data is None else Labelled.of(examples_of(calibration_data, names), names)
    return fit_recipe(
        TransformersReader(model, tokenizer),
        names,
        Labelled.of(examples, names),
        Recipe(**recipe),
        calibration,
        examples_of(traffic),
    )


def fit_probe(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    *,
    data: LabeledExamples,
    spec: ProbeFitSpec | None = None,
    stats: ActivationStats | None = None,
    calibration_data: LabeledExamples | None = None,
    allow_model_mismatch: bool = False,
) -> Probe:
    calibration = {"probe": calibration_data} if calibration_data else {}
    return fit_named(
        model, tokenizer, {"probe": data}, {"probe": spec or ProbeFitSpec()}, stats, calibration, allow_model_mismatch
    )["probe"]


def evaluate_probe(
    probe: Probe,
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    data: LabeledExamples,
    allow_model_mismatch: bool = False,
) -> ErrorRates:
    """Error rates with intervals, on examples rendered as the probe's own were."""
    reader = TransformersReader(model, tokenizer)
    check_probes({"probe": probe}, model.config, lambda: reader.fingerprint, allow_model_mismatch)
    rows = _render(reader, data, str(probe.meta.get("prompt_format", "chat_prompt")))
    return ErrorRates.of(raw_scores(reader, {"probe": probe}, rows)[:, 0] + probe.bias >= 0, _labels(data).numpy())


def fit_named(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    data: Mapping[str, LabeledExamples],
    specs: Mapping[str, ProbeFitSpec],
    stats: ActivationStats | None,
    calibration: Mapping[str, LabeledExamples],
    allow_model_mismatch: bool,
) -> dict[str, Probe]:
    reader, probes = TransformersReader(model, tokenizer), {}
    swept = {name: spec for name, spec in specs.items() if spec.method != "ridge"}
    for spec in swept.values():
        _check_stats(reader, spec, stats, allow_model_mismatch)
    if swept:
        probes = _fit_swept(reader, data, swept, stats, calibration)
    by_recipe = defaultdict(list)
    for name, spec in specs.items():
        if spec.method == "ridge":
            by_recipe[repr(spec)].append(name)
    for names in by_recipe.values():
        spec = specs[names[0]]
        layers = spec.candidates(reader.num_layers) if spec.candidate_layers or spec.layer_range else None
        recipe = Recipe(spec.span, spec.pooling, spec.window, layers and spread_layers(layers), spec.calibration)
        held_back = _labelled(names, calibration) if set(names) & set(calibration) else None
        probes |= fit_recipe(reader, names, _labelled(names, data), recipe, held_back)
    return {name: probes[name] for name in data}


def _labelled(names: list[str], data: Mapping[str, LabeledExamples]) -> Labelled:
    labels: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(names), np.nan, np.float32))
    for index, name in enumerate(names):
        for texts, value in ((data[name].negatives, 0), (data[name].positives, 1)) if name in data else ():
            for text in texts:
                labels[text][index] = value
    return Labelled(
        [Example([{"role": "user", "content": text}], place=f"the example {text[:40]!r}") for text in labels],
        np.stack(list(labels.values())),
    )


def _check_stats(reader: Reader, spec: ProbeFitSpec, stats: ActivationStats | None, allow_model_mismatch: bool) -> None:
    layers = spec.candidates(reader.num_layers)
    if not spec.needs_stats:
        return
    if stats is None:
        raise ValueError(f"method '{spec.method}' needs stats: pass StatsSpec(texts).estimate(model, tokenizer)")
    if stats.location != spec.location:
        raise ValueError(f"the stats have location '{stats.location}', but the spec has '{spec.location}'")
    if missing := sorted(set(layers) - set(stats.layer_ids)):
        raise ValueError(f"the stats do not cover layers {missing}")
    if (
        stats.model_type != reader.config.model_type
        or len(stats.mean[layers[0]]) != reader.config.get_text_config().hidden_size
    ):
        raise ValueError("the stats came from another model: the model_type or width differs")
    if not allow_model_mismatch:
        check_fingerprint("the stats", stats.model_fingerprint, lambda: reader.fingerprint._replace(template=""))


def _format(reader: Reader, data: LabeledExamples, wanted: str) -> str:
    if wanted == "chat_completion" and not hasattr(data, "prompts"):
        raise ValueError("prompt_format 'chat_completion' needs ContrastivePairs with prompts")
    if (
        wanted != "raw"
        and not reader.renderer.source
        or wanted == "chat_completion"
        and not getattr(data, "prompts", None)
    ):
        logger.warning(
            "prompt_format '%s' needs a chat template%s; using 'raw'",
            wanted,
            " and prompts" * (wanted == "chat_completion"),
        )
        return "raw"
    return wanted


def _render(reader: Reader, data: LabeledExamples, prompt_format: str) -> list[Rendered]:
    texts, renderer = [*data.positives, *data.negatives], reader.renderer
    rows = []
    for prompt, text in zip(list(getattr(data, "prompts", None) or []) * 2 or [""] * len(texts), texts, strict=True):
        place = f"the example {text[:40]!r}"
        if prompt_format == "chat_prompt":
            rows.append(Example([user(text)], place=place).render(reader))
            continue
        is_raw = prompt_format == "raw"
        token_ids = renderer.tokenize(prompt + text, special=True) if is_raw else renderer.encode([user(prompt)])
        rows.append(renderer.parse(checked(token_ids + ([] if is_raw else renderer.tokenize(text)), reader, place)))
    return rows


def _labels(data: LabeledExamples) -> torch.Tensor:
    return torch.arange(len(data.positives) + len(data.negatives)) < len(data.positives)


def _fit_swept(
    reader: Reader,
    data: Mapping[str, LabeledExamples],
    specs: Mapping[str, ProbeFitSpec],
    stats: ActivationStats | None,
    calibration: Mapping[str, LabeledExamples],
) -> dict[str, Probe]:
    sets = {
        (name, role): source[name]
        for role, source in (("data", data), ("calibration_data", calibration))
        for name in specs
        if name in source
    }
    formats = {key: _format(reader, examples, specs[key[0]].prompt_format) for key, examples in sets.items()}
    rows = {
        key: [tuple(row.token_ids) for row in _render(reader, examples, formats[key])] for key, examples in sets.items()
    }
    taps_of = {
        name: [tap_of(layer, spec.location) for layer in spec.candidates(reader.num_layers)]
        for name, spec in specs.items()
    }
    taps, poolings = (
        sorted({tap for own in taps_of.values() for tap in own}),
        sorted({spec.pooling for spec in specs.values()}),
    )
    distinct = list(dict.fromkeys(token_ids for own in rows.values() for token_ids in own))
    captured = {
        distinct[index]: torch.stack(
            [hidden[-1 if pooling == "last" else 0 :].float().mean(0) for pooling in poolings]
        ).cpu()
        for index, hidden in reader.activations([Excerpt(ids, 0) for ids in distinct], taps)
    }

    probes = {}
    for name, spec in specs.items():
        layers, where = (
            spec.candidates(reader.num_layers),
            (poolings.index(spec.pooling), [taps.index(tap) for tap in taps_of[name]]),
        )
        features = {
            role: Features(torch.stack([captured[ids][where] for ids in rows[name, role]]), _labels(sets[name, role]))
            for owner, role in sets
            if owner == name
        }
        source = list(features)[-1]
        best, records = sweep(spec, layers, features["data"], features[source], stats)
        layer = layers[best.position]
        meta = {
            "method": spec.method,
            "pooling": spec.pooling,
            "location": spec.location,
            "prompt_format": formats[name, "data"],
            "n_pos": len(data[name].positives),
            "n_neg": len(data[name].negatives),
            "layer_id": layer,
            "orientation_flipped": best.record["orientation_flipped"],
            "stats_used": spec.needs_stats,
            "polarity": POLARITY,
            "calibration": describe_rule(spec.calibration, source) | {key: best.record[key] for key in ("f1", "fpr")},
            "layer_sweep": records,
            "held_out": out_of_fold(spec, layers, features["data"], features.get("calibration_data"), stats),
            "longest_span": max(len(ids) for role in features for ids in rows[name, role]),
            "score_std": float((features["data"].values[:, best.position] @ best.weights).std()),
        }
        if spec.needs_stats and stats:
            meta["stats_fingerprint"] = stats.fingerprint()
        probes[name] = Probe(
            reader.config.model_type, spec.location, spec.pooling, [layer], {layer: best.weights}, best.bias, meta
        )
    record_model(reader, probes)
    return probes
