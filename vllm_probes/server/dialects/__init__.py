"""The APIs that are routed, one a file. Any other path that reaches the engine is refused there."""

from .base import Dialect, Payload
from .chat import Chat, ChatBatch
from .completions import Completions
from .messages import Messages
from .responses import Responses

_BY_PATH: dict[str, type[Dialect]] = {
    f"/v1{each.path}": each for each in (Chat, ChatBatch, Completions, Responses, Messages)
}
CLASSIFY_PATH = "/v1/probes"
ROUTED_PATHS = frozenset([*_BY_PATH, CLASSIFY_PATH, "/invocations"])


def dialect_of(path: str, body: Payload) -> Dialect:
    return _BY_PATH.get(path, Chat if "messages" in body else Completions)(body)
