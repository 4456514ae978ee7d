"""Scores of many prompts and of their earlier turns at once, against the plain reading of one prompt."""

from itertools import accumulate, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_probes import Probe
from vllm_probes.core.columns import Columns
from vllm_probes.core.pooling import pool_regions, score_tokens
from vllm_probes.core.readout import Readout
from vllm_probes.core.regions import flatten
from vllm_probes.core.spans import Content, Spans

HANDOVER = 2
# By message: its tokens, whether it is a tool's, and whether the assistant spoke before it.
conversations = st.lists(st.tuples(st.integers(1, 40), st.booleans(), st.booleans()), min_size=1, max_size=7)


def readout_of(shapes):
    def probe(number, span, pooling, header=False):
        extra = {"focus": {"focus": {0: [0.0, 1.0]}}, "window": {"length_penalty": 0.5 * (not header)}}.get(pooling, {})
        weights = {0: [number + 1.0, 0.0, number + 1.0, 1.0] if pooling == "mean_last" else [number + 1.0, 0.0]}
        return Probe("llama", "layer_input", pooling, [0], weights, 0, span=span, window=3, header=header, **extra)

    probes = {f"p{number}": probe(number, *shape) for number, shape in enumerate(shapes)}
    columns = Columns(probes.values())
    return Readout.of(probes, columns), columns.weights.shape[2]


SHAPES = [
    *product(["prompt", "last_user", "untrusted", "tool"], ["last", "mean", "mean_last", "window"]),
    *product(["last_user", "untrusted"], ["focus"]),
    *product(["prompt", "last_user", "untrusted", "tool"], ["focus", "window"], [True]),
]


def spans_of(messages):
    ends, turns = list(accumulate(size + 3 for size, _, _ in messages)), accumulate(new for _, _, new in messages)
    contents = [
        Content(end - size, end, is_tool, turn)
        for (size, is_tool, _), end, turn in zip(messages, ends, turns, strict=True)
    ]
    return Spans(ends[-1] + HANDOVER, contents, HANDOVER)


@given(st.lists(conversations, min_size=1, max_size=3), st.lists(st.sampled_from(SHAPES), min_size=1, max_size=4))
def test_each_view_scores_what_the_conversation_did_when_it_ended_there(batch, shapes):
    readout, columns = readout_of(shapes)
    scores = torch.randn(400, columns, generator=torch.Generator().manual_seed(0))
    views = [readout.views(spans_of(messages), with_history=True) for messages in batch]
    pooled = pool_regions(scores, [region for own in views for view in own for region in flatten(view)])
    expected = [
        score_tokens(readout, spans_of(messages[:count]), scores)
        for messages in batch
        for count in [len(messages), *(index for index in range(1, len(messages)) if messages[index][2])]
    ]
    np.testing.assert_allclose(readout.view_scores(views, pooled), expected, atol=1e-5)


def test_a_long_history_pools_each_message_twice_at_most():
    readout, _ = readout_of([("last_user", "focus"), ("untrusted", "mean"), ("tool", "window")])
    views = readout.views(spans_of([(5, False, False), *[(5, True, True)] * 2000]), with_history=True)
    assert len(views) == 2001 and sum(len(flatten(view)) for view in views) <= 2 * (1 + 2001 + 2000)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("last_user", "mean"), 4),
        (("untrusted", "mean"), (2 * 1 + 64 * 4) / 66),
        (("last_user", "window"), 4 - 0.5 * np.log(2)),
        (("untrusted", "last"), 4),
    ],
)
def test_two_messages_combine_as_their_pooling_says(shape, expected):
    spans, scores = spans_of([(2, False, False), (64, False, False)]), torch.full((80, 1), 4.0)
    scores[:5] = 1
    assert score_tokens(readout_of([shape])[0], spans, scores) == pytest.approx([expected])
