"""Spans on the real chat templates of the most served families, which the `trl` package ships."""

import json
import re
from functools import cache
from importlib.metadata import distribution

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from vllm_probes.core.messages import assistant, is_scored, system, tool_exchange, user, with_arguments_as_text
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
