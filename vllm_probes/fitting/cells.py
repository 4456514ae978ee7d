"""What a row's fields mean: labels, messages and tools, as JSON or as the text of a cell, and how to write them."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

from ..core.messages import Message, Tool, has_media, is_scored, text_of, user
from .tables import Fields

MAX_ROW_CHARACTERS = 1 << 23  # Some two million tokens.
# What a spreadsheet might compute, or rewrite as a number, a date or a truth value. `review` puts a quote before it.
FORMULA = re.compile(r"'*(?:[\s=+\-@＝＋－＠]|(?:[\d\s.,:/%$€£()-]+|true|false)\Z)", re.IGNORECASE)
CELL_CHARACTERS = 16_000  # A spreadsheet's cell holds 32,767 units of UTF-16, and a character may take two.
CUT = " [cut here; review_context has all of it]"
CONTINUED = "…"  # On both sides of a break between cells, so that no piece is trimmed or computed.
CONTINUATION = re.compile(r"(review_context|tools)_\d+")  # The columns that take the later pieces.
# What XML cannot hold, and what Excel would read as an escape.
_UNSAFE = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_COLLECTION = re.compile(
    r"(?:array\(|set\(|frozenset\()?[\[({](.*?)[\])}](?:,\s*dtype=.*)?\)?|(?:frozen)?set\(\)", re.DOTALL
)


def is_audit_line(record: Mapping[str, object]) -> bool:
    return {"request_id", "policy", "finish_reasons"} <= record.keys()


def labels_in(value: object) -> frozenset[str]:
    labels = set()
    for label in _split(value) if isinstance(value, str) else value if isinstance(value, list) else [value]:
        if isinstance(label, dict | list):
            raise ValueError("labels must be names")
        if isinstance(label, float):  # As pandas keeps a column of numbers that has gaps.
            label = None if math.isnan(label) else int(label) if label.is_integer() else label
        label = unicodedata.normalize("NFKC", " ".join(str("" if label is None else label).split()))
        if label.startswith(".") or len(label.encode()) > 100 or re.search(r'[/\\"\x00-\x1f]', label):
            raise ValueError(
                f"the label {label[:100]!r} cannot name a folder: "
                "use at most 100 bytes, no slash or quote, and no leading dot"
            )
        labels.add(label)
    return frozenset(labels - {""})


def _split(cell: str) -> list[str]:
    """`a; b`, `a, b` and `a|b`, or a list, tuple, set or array as Python and NumPy print them."""
    cell = cell.strip()
    if len(cell) < 10_000 and (collection := _COLLECTION.fullmatch(cell)):
        cell = re.sub(r"np\.\w+\(([-\d.]+)\)", r"\1", collection[1] or "")
        if not re.sub(r"np\.str_|[\s,()]", "", _QUOTED.sub("", cell)):
            return [single or double for single, double in _QUOTED.findall(cell)]
        if re.fullmatch(r"[\d\s]+", cell):
            return cell.split()
    return [part.strip().strip("'\"") for part in re.split(r"[;,|\n]", cell)]


def tools_in(record: Fields) -> list[Tool] | None:
    tools = _parsed(_joined(record, "tools")) or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("`tools` must be a list of objects")
    return tools


def messages_in(record: Fields) -> list[Message]:
    text, messages = record.get("text"), conversation_in(record.get("messages"))
    if text and messages:
        raise ValueError("give `text` or `messages`, not both")
    if not messages:
        if not (isinstance(text, str) and text.strip()):
            raise ValueError(
                "`text` must be a non-empty string"
                if "text" in record
                else f"no `text` or `messages` among {sorted(record)}"
            )
        messages = conversation_in(_in_context(text, record) if "review_context" in record else [user(text)])
    is_logged_request = is_audit_line(record) and any(message["role"] != "assistant" for message in messages)
    if not any(map(is_scored, messages)) and not is_logged_request:
        raise ValueError("`messages` has no user message")
    if (length := sum(len(text_of(message)) for message in messages)) > MAX_ROW_CHARACTERS:
        raise ValueError(f"its {length} characters exceed the limit of {MAX_ROW_CHARACTERS}")
    return messages


def _in_context(cell: str, record: Fields) -> object:
    """A row that `review` wrote. Its text belongs in the one message of the context that has no content."""
    text = cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
    try:
        context = _parsed(_joined(record, "review_context")) or [{"role": "user"}]
    except json.JSONDecodeError:
        context = None
    messages = context if isinstance(context, list) else []
    gaps = [message for message in messages if isinstance(message, dict) and "content" not in message]
    if len(gaps) != 1:
        raise ValueError("`review_context` is damaged; restore it, or clear it to use the text alone")
    [message] = gaps
    original = message.pop("exact_content", text)
    shown = shown_text(original)
    if original == text or shown.split() == text.split():
        message["content"] = original
    elif isinstance(original, str) and not shown.endswith(CUT):  # The user's edit stands.
        message["content"] = text
    else:
        raise ValueError(
            "`text` was edited, but shows only part of its message; undo that, or clear `review_context` to keep it"
        )
    return messages


def without_text(messages: Sequence[Message], index: int) -> tuple[str, list[Message]]:
    """The inverse of `_in_context`: one message's text for a cell, and the context that it leaves."""
    gap = dict(messages[index])
    content = gap.pop("content")
    text = shown_text(content)
    if text != content or "exact_content" in gap:
        gap["exact_content"] = content
    return text, [*messages[:index], gap, *messages[index + 1 :]]


def shown_text(content: object) -> str:
    """As much of a message's content as a cell keeps unchanged."""
    text = re.sub(r"\r\n?", "\n", text_of({"content": content})).strip()
    return _UNSAFE.sub("\ufffd", text[:CELL_CHARACTERS]) + CUT * (len(text) > CELL_CHARACTERS)


def text_cell(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def labels_cell(labels: Sequence[str]) -> str:
    plain = text_cell(", ".join(labels))
    return plain if _split(plain) == list(labels) or not labels else json.dumps(labels, ensure_ascii=False)


def json_cells(key: str, value: Sequence[object]) -> dict[str, str]:
    """By column: `key`, and then `key_2` and so on if one cell is too small."""
    text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
    text = text.replace(";", "\\u003b")  # Some regions' Excel splits there, and what follows might be a formula.
    cells = {}
    for number, start in enumerate(range(0, len(text), CELL_CHARACTERS), 1):
        end = start + CELL_CHARACTERS
        piece = CONTINUED * (start > 0) + text[start:end] + CONTINUED * (end < len(text))
        cells[f"{key}_{number}" if start else key] = piece
    return cells


def _joined(record: Fields, key: str) -> object:
    """The inverse of `json_cells`."""
    if not isinstance(piece := record.get(key), str):
        return piece
    pieces: list[str] = []
    while piece.endswith(CONTINUED):
        pieces.append(piece.removesuffix(CONTINUED))
        piece = str(record.get(f"{key}_{len(pieces) + 1}") or "").removeprefix(CONTINUED)
    return "".join([*pieces, piece])


def conversation_in(value: object) -> list[Message]:
    """Messages in the OpenAI form, converted for chat templates as vLLM converts them."""
    messages = _parsed(value) or []
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise ValueError("`messages` must be a list of objects with `role` and `content`")
    conversation: list[Message] = []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list) and all(isinstance(part, dict) and part.keys() - {"type"} for part in content):
            content = [{"type": "text", **part} if "text" in part else part for part in content]
            if len(content) == 1 and not has_media({"content": content}):
                content = text_of({"content": content})
        elif not isinstance(content, str):
            raise ValueError("a message's content must be text, or a list of parts that each hold text or media")
        text_of({"content": content}).encode()  # A lone surrogate cannot be tokenised.
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else []:
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                function["arguments"] = _parsed(function.get("arguments")) or {}
        conversation.append(message | {"role": message["role"].strip().lower(), "content": content})
    return conversation


def _parsed(value: object) -> object:
    return (json.loads(value) if value.strip() else None) if isinstance(value, str) else value
