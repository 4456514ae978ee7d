"""Each API through its real client, streamed or not, reduced to one shape."""

from dataclasses import dataclass, field

from tests.support.tiny import bare, user

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass
class Reply:
    text: str = ""
    refusal: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str = ""
    probes: list = field(default_factory=list)  # Every `probes` object, in order.

    def note(self, event, carries_text):
        probes = getattr(event, "probes", None)
        if probes and not self.probes:
            assert not (self.text or self.refusal or self.reasoning), "probes came after text"
        self.probes += [probes] if probes else []
        assert not (carries_text and self.expects_probes and not self.probes), "the first text came without probes"

    expects_probes: bool = True


def chat(server, text, stream, reply, schema=False, tool_choice=None, **extra):
    options = (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}} if schema else {}
    )
    if tool_choice:
        choice = {"type": "function", "function": {"name": "f"}} if tool_choice == "named" else tool_choice
        options |= {
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
            "tool_choice": choice,
        }
    result = server.chat(text, stream=stream, max_tokens=extra.pop("max_tokens"), extra_body=extra, **options)
    for event in result if stream else [result]:
        message = event.choices[0].delta if stream else event.choices[0].message
        reasoning = getattr(message, "reasoning", None)
        reply.note(event, message.content or message.refusal or reasoning)
        reply.text, reply.refusal = reply.text + (message.content or ""), reply.refusal + (message.refusal or "")
        reply.reasoning, reply.calls = reply.reasoning + (reasoning or ""), reply.calls + (message.tool_calls or [])
        reply.finish = event.choices[0].finish_reason or reply.finish


def responses(server, text, stream, reply, schema=False, tool_choice=None, **extra):
    options = {
        "model": "m",
        "input": text,
        "temperature": 0,
        "max_output_tokens": extra.pop("max_tokens"),
        "extra_body": extra,
    }
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}
    if tool_choice:
        choice = {"type": "function", "name": "f"} if tool_choice == "named" else tool_choice
        options |= {
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}],
            "tool_choice": choice,
        }
    final, streamed = server.openai.responses.create(stream=stream, **options), ""
    for event in final if stream else ():
        reply.note(event, event.type.endswith(".delta"))
        streamed += event.delta if event.type in ("response.output_text.delta", "response.refusal.delta") else ""
        final = getattr(event, "response", None)
    if not stream:
        reply.note(final, True)
    parts = [part for item in final.output if item.type == "message" for part in item.content]
    reply.text, reply.refusal = final.output_text, "".join(part.refusal for part in parts if part.type == "refusal")
    reply.reasoning = "".join(part.text for item in final.output if item.type == "reasoning" for part in item.content)
    reply.calls = [item for item in final.output if item.type == "function_call"]
    reply.finish = {"max_output_tokens": "length"}.get(
        reason := final.incomplete_details and final.incomplete_details.reason, reason or "stop"
    )
    assert not stream or streamed == reply.text + reply.refusal


def messages(server, text, stream, reply, schema=False, tool_choice=None, **extra):
    options = {
        "model": "m",
        "messages": user(text),
        "max_tokens": extra.pop("max_tokens"),
        "extra_body": extra | {"temperature": 0},
    }
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
    if tool_choice:
        choice = {"auto": {"type": "auto"}, "required": {"type": "any"}, "named": {"type": "tool", "name": "f"}}[
            tool_choice
        ]
        options |= {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": choice}
    if stream:
        with server.anthropic.messages.stream(**options) as events:
            for event in events:
                if event.type in ("content_block_delta", "message_delta"):
                    reply.note(event, True)
            final = events.get_final_message()
    else:
        reply.note(final := server.anthropic.messages.create(**options), True)
    reply.text, reply.reasoning = (
        "".join(getattr(block, kind, "") for block in final.content) for kind in ("text", "thinking")
    )
    reply.calls = [block for block in final.content if block.type == "tool_use"]
    reply.finish = {"end_turn": "stop", "max_tokens": "length"}.get(final.stop_reason, final.stop_reason)


def completions(server, text, stream, reply, **extra):
    result = server.openai.completions.create(
        model="m", prompt=bare(text), stream=stream, temperature=0, max_tokens=extra.pop("max_tokens"), extra_body=extra
    )
    for event in result if stream else [result]:
        reply.note(event, event.choices[0].text)
        reply.text, reply.finish = reply.text + event.choices[0].text, event.choices[0].finish_reason or reply.finish


CHAT_APIS = [chat, responses, messages]
APIS = [*CHAT_APIS, completions]


def call(api, server, text, stream, expects_probes=True, max_tokens=26, **options):
    api(server, text, stream, reply := Reply(expects_probes=expects_probes), max_tokens=max_tokens, **options)
    return reply
