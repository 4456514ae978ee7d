"""Messages in the OpenAI form, and whose words they are."""

import json
from collections.abc import Mapping

Message = Mapping[str, object]  # At least `role`; usually `content`, as text or a list of parts.
Tool = Mapping[str, object]

_NOT_THE_USERS = frozenset(["system", "developer", "assistant"])
_TOOL_ROLES = frozenset(["tool", "function", "ipython", "observation"])
_TEXT_PARTS = frozenset(["text", "input_text", "output_text", "refusal", "thinking", "tool_reference"])


def is_scored(message: Message) -> bool:
    """A role that we do not know counts as the user's."""
    return message["role"] not in _NOT_THE_USERS


def is_tool(message: Message) -> bool:
    return message["role"] in _TOOL_ROLES


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in content
    )


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def with_arguments_as_text(message: Message) -> Message:
    """Templates take a call's arguments as a mapping, and the APIs as JSON."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message

    def converted(call: Mapping[str, object]) -> Mapping[str, object]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or isinstance(function.get("arguments"), str | None):
            return call
        return {**call, "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return {**message, "tool_calls": list(map(converted, calls))}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def tool_exchange(name: str, result: str) -> list[Message]:
    """A call and its result. Mistral wants ids of nine letters and digits."""
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]
