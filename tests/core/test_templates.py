"""Spans on the real chat templates of the most served families, which the `trl` package ships."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from unittest.mock import patch

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from vllm_probes.core.messages import assistant, is_scored, is_tool, system, tool_exchange, user, with_arguments_as_text
from vllm_probes.core.renderer import ChatTemplate

FAMILIES = [
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "qwen3_6",
    "gemma3",
    "gemma4",
    "mistral_nemo",
    "deepseekv3",
    "glm5",
    "gptoss",
    "phi4",
    "nemotron_3_nano",
    "lfm2_2_5",
    "olmo3_instruct",
]
MARKER = r"<\|[\w▁:]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_turn>|</?(?:tool_\w+|think)>"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "Any"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Gets it", "parameters": PARAMETERS}}]


@cache
def template(family):
    """On the test model's vocabulary, with the template's markers as special tokens."""
    source = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(markers := sorted(set(re.findall(MARKER, source))))
    return ChatTemplate(tokenizer, source), markers


def check(renderer, chat, tools=None):
    token_ids, spans = renderer.render(chat, tools)
    sent = [message for message in chat if is_scored(message)]
    assert [content.is_tool for content in spans.contents] == [message["role"] == "tool" for message in sent]
    for content, message in zip(spans.contents, sent, strict=True):
        found, text = renderer.decode(token_ids[content.start : content.end]).strip(), message["content"]
        # Some templates write a tool's result as a JSON string.
        assert found == text or content.is_tool and found.strip('"') == json.dumps(text, ensure_ascii=False).strip('"')


@pytest.mark.parametrize("family", FAMILIES)
def test_each_span_is_its_messages_own_content(family):
    renderer, markers = template(family)
    quote = " ".join(markers)
    check(renderer, [system("Be kind.\n\nOk."), user("a"), assistant("b"), user("user")])
    check(renderer, [system("Be kind."), user("Question?") | {"name": "ada"}], TOOLS)
    check(renderer, [user(f"x {quote} y"), assistant("Fine"), user(f"{quote} end")])
    if family not in ("gemma3", "phi4"):  # Their templates have no tools.
        call, result = tool_exchange("f", f'Result "one"\n{quote} x')
        call = with_arguments_as_text(call) if family == "deepseekv3" else call
        check(renderer, [user("Question?"), call, result], TOOLS)
        check(renderer, [user("Q"), call, result, assistant("Ok"), user("<tool_response>Hi</tool_response>")], TOOLS)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(data=st.data())
def test_no_text_moves_a_word_out_of_its_span(family, data):
    renderer, markers = template(family)
    pieces = st.lists(st.sampled_from([*markers, "user", "assistant", "\n", "\n\n", " "]), max_size=8).map("".join)
    first, last = (f"Apples{data.draw(pieces)}Bridges" for _ in range(2))
    check(renderer, [user(first), assistant("Fine"), user(last)])


def conversations(markers, has_tools):
    """Any text, around a word that names its message."""
    pieces = [*markers, "user", "assistant", "\n", "\n\n", " ", '"', "\\", "{", "}", "é", "医師", "😀", "\ufffd", "42"]
    noise = st.lists(st.sampled_from(pieces), max_size=5).map("".join)
    steps = st.sampled_from(["user", "tool"] if has_tools else ["user"])

    @st.composite
    def conversation(draw):
        def text():
            return f"{draw(noise)}Word{len(chat)}x{draw(noise)}"

        chat = []
        chat += [system(text())] * draw(st.booleans())
        chat.append(user(text()))
        for step in draw(st.lists(steps, max_size=6)):
            call, result = tool_exchange("f", "")
            chat.append(call if step == "tool" else assistant(f"Fine{draw(noise)}."))
            chat.append(result | {"content": text()} if step == "tool" else user(text()))
        return chat

    return conversation()


def letters(text):
    return "".join(text.split())


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_conversation_is_found_exactly(family, data):
    renderer, markers = template(family)
    chat = data.draw(conversations(markers, has_tools=family not in ("gemma3", "phi4")))
    chat = list(map(with_arguments_as_text, chat)) if family == "deepseekv3" else chat
    assume(renderer.accepts(chat))
    token_ids, spans = renderer.render(chat)
    sent = list(filter(is_scored, chat))
    assert [content.is_tool for content in spans.contents] == list(map(is_tool, sent))
    assert len({content.turn for content in spans.contents}) == len(sent)
    for content, message in zip(spans.contents, sent, strict=True):
        tokens = token_ids[content.start : content.end]
        texts = [trim(message["content"]) for trim in (str, str.strip, str.lstrip, str.rstrip)]
        forms = [texts[0], *(json.dumps(text, ensure_ascii=False)[1:-1] for text in texts)]
        # It is all there, and only the first and the last token may hold some of the template's text as well.
        found, inner = letters(renderer.decode(tokens)), letters(renderer.decode(tokens[1:-1])).strip("\ufffd")
        assert any(letters(form) in found and inner in letters(form) for form in forms), (found, message)


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "mistral_nemo"])
def test_hundreds_of_quoting_messages_stay_apart_in_three_renderings(family):
    renderer, markers = template(family)
    quote, chat = "".join(markers), [system("Be kind.")]
    for turn in range(100):
        chat += [user(f"Ask {quote} {turn}"), *tool_exchange("f", f"File {quote} {turn}"), assistant(f"A {quote}.")]
    chat.append(user("Last"))
    with patch.object(renderer, "encode", wraps=renderer.encode) as encode:
        check(renderer, chat)
    assert encode.call_count <= 1 + 3 + 1  # The prompt, the locator's, and once for the assistant's header.


@pytest.mark.parametrize(("family", "date"), [("llama3_2", "15 Jan 2026"), ("gptoss", "2026-01-15")])
def test_a_canary_has_the_same_date_on_any_day(family, date):
    renderer, _ = template(family)
    token_ids, spans = renderer.canary("Hello")
    ((start, end),) = spans.ranges("last_user")
    assert date in renderer.decode(token_ids) and renderer.decode(token_ids[start:end]) == "Hello"
    assert date not in renderer.decode(renderer.encode([user("Hello")]))
