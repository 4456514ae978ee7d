"""Messages in the OpenAI form, and whose words they are."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

Message = Mapping[str, object]  # At least `role`; usually `content`, as text or a list of parts.
Tool = Mapping[str, object]

_SYSTEM_ROLES = frozenset(["system", "developer"])
_NOT_THE_USERS = _SYSTEM_ROLES | {"assistant"}
_TOOL_ROLES = frozenset(["tool", "function", "ipython", "observation"])
_PLAIN_PARTS = frozenset(["text", "input_text", "output_text"])
_TEXT_PARTS = _PLAIN_PARTS | {"refusal", "thinking", "tool_reference"}
# What else of a message templates write into the prompt, and the form in which it is a mere identifier.
_IDENTIFIERS = {
    "role": re.compile(r"\w{0,16}", re.ASCII),
    "name": re.compile(r"[\w.:-]{0,64}", re.ASCII),
    "tool_call_id": re.compile(r"[\w.:|-]{0,128}", re.ASCII),
}
# A message is cut into fragments if this many of its parts are this short, end in mid-sentence, and precede another.
MIN_FRAGMENTS, FRAGMENT_CHARACTERS = 4, 32
_SENTENCE_ENDS = tuple(".!?:;>\n。！？：；")


def is_scored(message: Message) -> bool:
    """A role that we do not know counts as the user's."""
    return message["role"] not in _NOT_THE_USERS


def is_tool(message: Message) -> bool:
    return message["role"] in _TOOL_ROLES


def has_user_text(messages: Sequence[Message]) -> bool:
    for message in reversed(messages):
        if is_scored(message) and not is_tool(message) and (has_media(message) or text_of(message).strip()):
            return True
    return False


def scored_indices(messages: Sequence[Message]) -> list[int]:
    """If the user has said nothing, the system's message is the request, and counts as the user's."""
    scored = [index for index, message in enumerate(messages) if is_scored(message)]
    if has_user_text(messages):
        return scored
    systems = [index for index, each in enumerate(messages) if each["role"] in _SYSTEM_ROLES and each.get("content")]
    return sorted([*systems, *(index for index in scored if is_tool(messages[index]))]) if systems else scored


def free_text_fields(message: Message) -> list[str]:
    """Those beside `content` that hold more than an identifier. The model may read them, so probes must."""
    values = {name: message.get(name) for name in _IDENTIFIERS}
    return [name for name, text in values.items() if isinstance(text, str) and not _IDENTIFIERS[name].fullmatch(text)]


def is_media(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") not in _TEXT_PARTS


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_media, content))


def plain_text(part: object) -> str | None:
    """None for a part of another kind."""
    text = part.get("text") if isinstance(part, dict) and part.get("type") in _PLAIN_PARTS else part
    return text if isinstance(text, str) else None


def fragmented_texts(messages: Sequence[Message]) -> Iterator[str]:
    """The whole text of each user message that is cut into fragments. Tools do return lists as one part an item."""
    for message in messages:
        parts = message.get("content")
        if isinstance(parts, list) and len(parts) > MIN_FRAGMENTS and is_scored(message) and not is_tool(message):
            texts = [text for text in map(plain_text, parts) if text]
            cuts = sum(
                max(len(text), len(following)) < FRAGMENT_CHARACTERS and not text.rstrip(" ").endswith(_SENTENCE_ENDS)
                for text, following in pairwise(texts)
            )
            if cuts >= MIN_FRAGMENTS:
                yield "".join(texts)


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
