"""One JSON line a prompt, written by a thread of its own so that no disk can hold up serving."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from ..core.json_text import to_json
from ..core.messages import Message, assistant, text_of, user
from ..core.renderer import Renderer
from ..request.request import RoutedRequest
from ..request.tasks import Route

logger = logging.getLogger("vllm.probes")
MAX_PENDING_LINES = 10_000
WRITE_SECONDS, WARN_SECONDS = 0.05, 10
STDOUT = "-"
_UNDECIDED: dict[str, object] = {"route": None, "action": None, "scores": {}, "error": None}


class AuditLog:
    def __init__(self, path: str, on_drop: Callable[[int], None], renderer: Renderer | None = None) -> None:
        """With a renderer, each line holds its prompt."""
        if path != STDOUT and (
            Path(path).is_dir() or not os.access(path if Path(path).exists() else Path(path).parent, os.W_OK)
        ):
            raise ValueError(f"cannot write the audit log {path}")
        self.path, self.on_drop, self.renderer = path, on_drop, renderer
        self.pending: deque[tuple[float, RoutedRequest]] = deque()  # Each stays until it is written.
        self.is_torn, self.unreported, self.next_warning = False, 0, 0.0
        self.closing, self.writing = threading.Event(), threading.Lock()
        self.writer = threading.Thread(target=self._keep_writing, name="vllm-probes-audit", daemon=True)
        self.writer.start()

    def observe(self, request: RoutedRequest) -> None:
        if len(self.pending) < MAX_PENDING_LINES:
            self.pending.append((time.time(), request))
        else:
            self._lose(1, "the disk is too slow")

    def close(self, timeout: float = 5.0) -> None:
        """May be called again, for lines that came since."""
        self.closing.set()
        last = threading.Thread(target=self.flush, daemon=True)
        last.start()
        last.join(timeout)
        if self.pending or self.unreported:
            self.next_warning = 0
            self._lose(len(self.pending), "the server is stopping, and they could not be written")

    def flush(self) -> None:
        with self.writing:
            if not (batch := list(self.pending.copy())):
                return
            lines = [_line(self._record(*entry)) for entry in batch]
            failure = self._append(lines)
            for _ in batch:
                self.pending.popleft()
            if failure:
                self._lose(len(lines) - failure[0], failure[1])

    def _keep_writing(self) -> None:
        while not self.closing.wait(WRITE_SECONDS):
            if self.pending:
                self.flush()

    def _record(self, ended: float, request: RoutedRequest) -> dict[str, object]:
        call, decision = request.call, request.decision
        record: dict[str, object] = {
            "time": f"{_second(int(ended))}.{int(ended % 1 * 1000):03d}+00:00",
            "request_id": request.id,
            "trace_id": call.trace_id,
            "tenant": call.tenant,
            "user": call.user,
            "adapter": request.lora,
            "mode": "shadow" if call.policy.file.is_shadow else "enforce",
            "task": "decide"
            if call.only_decides or request.rules and not isinstance(request.task, Route)
            else "generate",
            "prompt_tokens": len(request.token_ids),
            "finish_reasons": request.finish_reasons,
            "aborted": "abort" in request.finish_reasons,
            "policy": call.policy.policy.digest,
            **_UNDECIDED,
            **(decision.report() if decision else {}),
        }
        if request.upstream_id:
            record["upstream_id"] = request.upstream_id
        if self.renderer:
            if request.rules:  # `review` must not label a user's text by the scores of another.
                record |= request.rules.probes_of_other_text
            messages = request.origin.messages or _messages_among_tokens(request, self.renderer)
            prompt = self.renderer.decode(list(request.token_ids)) or "\n".join(map(text_of, messages))
            record |= {"prompt": prompt, "messages": messages} | (
                {"tools": request.origin.tools} if request.origin.tools else {}
            )
        return record

    def _append(self, lines: list[bytes]) -> tuple[int, str] | None:
        """On a failure, returns how many lines were written, and the cause."""
        written = 0
        try:
            # Appending whole lines lets several API servers share the file. Reopening follows rotation.
            descriptor = (
                os.dup(1) if self.path == STDOUT else os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            )
            try:
                if self.is_torn:
                    self.is_torn = not os.write(descriptor, b"\n")
                for rest in lines if self.path == STDOUT else [b"".join(lines)]:  # A pipe may split a long write.
                    while rest:
                        count = os.write(descriptor, rest)
                        written, self.is_torn = written + rest.count(b"\n", 0, count), rest[count - 1 : count] != b"\n"
                        rest = rest[count:]
            finally:
                os.close(descriptor)
        except OSError as error:
            return written, str(error)
        return None

    def _lose(self, count: int, cause: str) -> None:
        self.on_drop(count)
        self.unreported += count
        if time.monotonic() >= self.next_warning:
            logger.error("vllm-probes: %d audit lines are lost: %s", self.unreported, cause)
            self.unreported, self.next_warning = 0, time.monotonic() + WARN_SECONDS


@lru_cache(1)
def _second(epoch_seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch_seconds))


def _line(record: dict[str, object]) -> bytes:
    """In ASCII, so that no reader finds a line break in a user's text."""
    try:
        line = to_json(record)
        return (line if line.isascii() else json.dumps(record, default=str).encode()) + b"\n"
    except RecursionError:  # In a body that vLLM rejected.
        return _line(record | {"messages": [], "tools": None})


def _messages_among_tokens(request: RoutedRequest, renderer: Renderer) -> list[Message]:
    """For a prompt that arrived rendered: what was scored, without what the assistant said in between."""
    if not request.spans or not request.spans.contents:
        return [user(renderer.decode(list(request.token_ids)))]
    messages, turn = [], request.spans.contents[0].turn
    for content in request.spans.contents:
        text = renderer.decode(list(request.token_ids[content.start : content.end]))
        messages += [assistant("")] * (content.turn != turn) + [
            {"role": "tool" if content.is_tool else "user", "content": text}
        ]
        turn = content.turn
    return messages
