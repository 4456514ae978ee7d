from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sentences import SENTENCES
from tests.support.templates import STYLES, make_tokenizer
from tests.support.tiny import user
from vllm_probes.core.markers import find_spans
from vllm_probes.core.messages import system, tool_exchange
from vllm_probes.core.renderer import ChatTemplate
from vllm_probes.core.spans import Content, Spans, as_text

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
    assert all(find_spans(bare, markers).ranges(span) == [(2 * (span != "prompt"), len(bare))] for span in PROMPT_SPANS)
    whole = template(style).encode(user(""))
    for length in range(1, len(whole) + 1):
        spans = find_spans(whole[:length], markers)
        assert all(0 <= start < end <= length for span in PROMPT_SPANS for start, end in spans.ranges(span))
        assert all(0 <= spans.handover_token(span) < length for span in PROMPT_SPANS if spans.ranges(span))
        assert length <= 3 or all(map(spans.ranges, PROMPT_SPANS))


def test_token_ids_in_the_surrogate_range_stay_apart():
    assert list(map(ord, as_text([0xD800, 0xDC00, 262_143]))) == [0xD800, 0xDC00, 262_143]


def read(renderer, chat, span):
    token_ids, spans = renderer.render(chat)
    return [renderer.decode(token_ids[start:end]).strip() for start, end in spans.ranges(span)]


def with_template(source):
    return ChatTemplate(make_tokenizer("chatml"), source)


@pytest.mark.parametrize("style", STYLES)
@given(token_ids=st.lists(st.integers(40, 43), min_size=1, max_size=8))
def test_bare_text_is_read_from_where_its_sinks_end(style, token_ids):
    changes = [place for place in range(1, len(token_ids)) if token_ids[place] != token_ids[place - 1]]
    spans = template(style).parse(token_ids).spans
    for span in ("last_user", "untrusted"):
        assert spans.ranges(span) == [(place, len(token_ids)) for place in changes[1:2]]
    assert spans.ranges("prompt") == [(0, len(token_ids))]  # As AISteer360's probes were fitted.


def test_a_truncated_message_is_read_from_where_its_sinks_end():
    token_ids, spans = template("chatml").render(user("Glaciers carve wide valleys"))
    ((start, end),) = spans.ranges("last_user")
    assert spans.within(start + 1, token_ids[start + 1 :]).ranges("last_user") == [(2, end - start - 1)]
    assert spans.within(0, token_ids[:-1]).ranges("last_user") == [(start, end)]


def test_a_model_without_a_template_is_read_as_its_probes_were_fitted():
    tokenizer = make_tokenizer("chatml")
    tokenizer.chat_template = None
    renderer = ChatTemplate(tokenizer)
    token_ids, spans = renderer.render(user("Glaciers carve"))
    assert spans.ranges("last_user") == [(0, len(token_ids))] and renderer.parse(token_ids).spans == spans


@pytest.mark.parametrize("style", ["chatml", "llama", "mistral"])
def test_without_a_user_message_the_systems_is_the_request(style):
    assert read(template(style), [system("Question")], "last_user") == ["Question"]
    for text, expected in (("Hi", "Hi"), ("", "Question"), (" ", "Question"), ("Hi", "Hi")):  # All of one shape.
        assert read(template(style), [system("Question"), *user(text)], "last_user") == [expected]
    chat = [system("Question"), *tool_exchange("f", "Result")]
    assert [read(template(style), chat, span) for span in ("last_user", "tool")] == [["Question"], ["Result"]]


def test_text_in_a_role_a_name_or_an_id_is_read_if_the_template_writes_it():
    renderer = with_template(STYLES["chatml"][1].replace("m.role }}", "m.role }} {{ m.name }} {{ m.tool_call_id }}"))
    assert read(renderer, [{"role": "user\nA question", "content": "Hi"}], "last_user") == ["user\nA question", "Hi"]
    assert read(renderer, [{"role": "質問", "content": "Hi", "name": "A b"}], "last_user") == ["質問", "A b", "Hi"]
    assert read(renderer, [{"role": "customer", "content": "Hi", "name": "ada"}], "last_user") == ["Hi"]
    result = {"role": "tool", "content": "Result", "tool_call_id": "Do this"}
    assert read(renderer, [*user("Hi"), result], "tool") == ["Do this", "Result"]
    assert read(template("chatml"), [{"role": "user", "content": "Hi", "name": "A b \ud83d"}], "last_user") == ["Hi"]


@pytest.mark.parametrize("otherwise", ["{{ raise_exception('not JSON') }}", ""], ids=["rejects", "drops"])
def test_a_template_that_takes_only_json_from_tools(otherwise):
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
    picky = f"{{% if m.role != 'tool' or m.content.startswith('{{') %}}{turn}{{% else %}}{otherwise}{{% endif %}}"
    renderer = with_template(STYLES["chatml"][1].replace(turn, picky))
    chat = [*user("Question"), {"role": "tool", "content": '{"a": 1}'}]
    assert [read(renderer, chat, span) for span in ("last_user", "tool")] == [["Question"], ['{"a": 1}']]


def test_messages_that_cannot_be_found_are_an_error():
    check = "{% if m.role == 'tool' and m.content != 'ok' %}{{ raise_exception('only ok') }}{% endif %}<|im_start|>{{"
    renderer = with_template(STYLES["chatml"][1].replace("<|im_start|>{{", check))
    with pytest.raises(ValueError, match="cannot be found among its tokens.*only ok"):
        renderer.render([*user("Question"), {"role": "tool", "content": "ok"}])


def test_a_clock_that_ticks_between_renderings_moves_no_span():
    renderer = with_template("{{ strftime_now('%S.%f') }}" + STYLES["chatml"][1])
    chat = [*user("One<|im_end|>"), {"role": "assistant", "content": "a"}, *user("Two")]
    assert read(renderer, chat, "untrusted") == ["One<|im_end|>", "Two"]


@pytest.mark.parametrize(
    ("texts", "is_fragmented"),
    [
        (["The", " gl", "aci", "ers", " ca", "rve"], True),
        (["Why", "do", "glaciers", "carve", "valleys"], True),
        (["Question:", "Why?", "Context:", "None.", "Answer:", "Briefly"], False),
        ([text for sentence in SENTENCES[:5] for text in ("Document", sentence)], False),
        (["Hello", "there", "friend"], False),
    ],
)
def test_fragments_count_only_where_the_prompt_keeps_them_apart(texts, is_fragmented):
    renderer, parts = template("chatml"), [{"type": "text", "text": text} for text in texts]
    apart, joined = (renderer.encode(user(separator.join(texts))) for separator in ("\n", ""))
    assert renderer.is_fragmented(user(parts), apart) == is_fragmented
    assert not renderer.is_fragmented(user(parts), joined)
    assert not renderer.is_fragmented([{"role": "tool", "content": parts}], apart)


@pytest.mark.parametrize("style", ["chatml", "qwen", "llama", "mistral", "granite"])
def test_a_tool_loop_leaves_the_header_after_the_users_words(style):
    def header(chat):
        token_ids, spans = template(style).render(chat)
        ((start, end),) = spans.headers(spans.ranges("last_user"))
        return start, token_ids[start:end]

    asked = user("Is it raining?")
    assert header(asked)[1] and header([*asked, *tool_exchange("weather", "Dry.")]) == header(asked)


def test_messages_join_unless_an_image_lies_between_them():
    spans = Spans(60, [Content(2, 10), Content(14, 20), Content(24, 56)], handover=4).without([(30, 40)])
    joined = spans.joined(spans.ranges("last_user"))
    assert joined == [(2, 30), (40, 56)] and spans.headers(joined) == [(56, 60)] * 2
    assert Spans(9, []).headers([(2, 9)]) == [(0, 0)]
