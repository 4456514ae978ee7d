from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.templates import STYLES, make_tokenizer
from tests.support.tiny import user
from vllm_probes.core.markers import find_spans
from vllm_probes.core.renderer import ChatTemplate
from vllm_probes.core.spans import as_text

PROMPT_SPANS = ["prompt", "last_user", "untrusted"]


@cache
def template(style):
    return ChatTemplate(make_tokenizer(style))


def texts(style, chat, span):
    """From the messages, and from the markers of the rendered prompt, which must agree."""
    token_ids, spans = template(style).render(chat)
    found = [
        [template(style).decode(token_ids[start:end]).strip() for start, end in own.ranges(span)]
        for own in (spans, find_spans(token_ids, template(style).markers))
    ]
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("style", STYLES)
@given(contents=st.lists(st.text("ab user\n.é😀", min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_user_messages_are_found_exactly(style, contents):
    contents = contents[: len(contents) - 1 + len(contents) % 2]
    chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    system = [{"role": "system", "content": "Be kind."}] * (style != "gemma")
    assert texts(style, system + chat, "last_user") == [contents[-1].strip()]
    assert texts(style, system + chat, "untrusted") == [text.strip() for text in contents[::2]]


@pytest.mark.parametrize("style", ["chatml", "qwen", "llama", "mistral", "granite"])
def test_tool_results_are_untrusted_but_no_user_message(style):
    chat = [
        *user("Question"),
        {"role": "assistant", "content": "Looking"},
        *({"role": "tool", "content": text} for text in ("First", "Second")),
    ]
    assert texts(style, chat, "last_user") == ["Question"]
    untrusted = " ".join(texts(style, chat, "untrusted"))
    assert all(word in untrusted for word in ("Question", "First", "Second")) and "Looking" not in untrusted
    assert texts(style, chat, "tool") == ["First", "Second"]


@pytest.mark.parametrize("style", STYLES)
def test_last_user_is_every_message_since_the_assistants(style):
    chat = [*user("Old"), {"role": "assistant", "content": "a"}, *user("Question"), *user("thanks")]
    assert texts(style, chat, "last_user") == ["Question", "thanks"]


@pytest.mark.parametrize("style", STYLES)
def test_edge_cases_still_have_a_token_to_read(style):
    bare, markers = template(style).tokenize("No markers here"), template(style).markers
    assert all(find_spans(bare, markers).ranges(span) == [(0, len(bare))] for span in PROMPT_SPANS)
    whole = template(style).encode(user(""))
    for length in range(1, len(whole) + 1):
        spans = find_spans(whole[:length], markers)
        assert all(0 <= start < end <= length for span in PROMPT_SPANS for start, end in spans.ranges(span))
        assert all(0 <= spans.handover_token(span) < length for span in PROMPT_SPANS)


def test_token_ids_in_the_surrogate_range_stay_apart():
    assert list(map(ord, as_text([0xD800, 0xDC00, 262_143]))) == [0xD800, 0xDC00, 262_143]
