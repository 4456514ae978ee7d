"""Holds a response back until its prompt is decided: its headers name the route, and it may not be sent at all."""

from starlette.types import Message, Send

from ..request.request import Status
from .reporter import Reporter


class Gate:
    def __init__(self, reporter: Reporter, send: Send, edits_body: bool = True, waits: bool = True) -> None:
        self.call, self.reporter, self.forward, self.edits_body = reporter.call, reporter, send, edits_body
        self.waits = waits
        self.start: Message = {}
        self.held: list[bytes] = []  # The Responses API announces itself before it asks the engine.
        self.is_stream = self.is_open = False

    async def send(self, message: Message) -> None:
        if not self.is_open:
            if message["type"] == "http.response.start":
                self.start = message
                self.is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
                return
            self.held.append(message.get("body", b""))
            if self.call.rejection or self.is_handed_off() or message.get("more_body") and not self._is_decided():
                return
            await self.open(b"".join(self.held), message.get("more_body", False))
        else:
            if self.is_stream and self.edits_body and message.get("body"):
                message["body"] = self.reporter.events(message["body"])
            await self.forward(message)

    async def open(self, body: bytes, has_more: bool = False) -> None:
        headers = [*self.start["headers"], *self.reporter.headers()]
        # vLLM's answer to a client that has gone is an empty 200.
        if self.edits_body and self.start["status"] == 200 and self.call.requests and body:
            body = self.reporter.events(body) if self.is_stream else self.reporter.whole(body)
        if self.edits_body and not has_more:
            headers = [header for header in headers if header[0] != b"content-length"]
            headers.append((b"content-length", b"%d" % len(body)))
        self.is_open = True
        await self.forward({**self.start, "headers": headers})
        await self.forward({"type": "http.response.body", "body": body, "more_body": has_more})

    def _is_decided(self) -> bool:
        call = self.call
        if not self.waits:
            return True
        if call.policy.handoffs:  # Any of its prompts may yet be handed off.
            return len(call.requests) >= max(call.prompts, 1) and all(
                each.status is not Status.ADMITTED for each in call.requests
            )
        return any(each.origin.number == 0 and each.status is not Status.ADMITTED for each in call.requests)

    def is_handed_off(self) -> bool:
        return (
            self.call.hands_off
            and self.start.get("status") == 200
            and any(self.held)
            and any(each.awaits_handoff for each in self.call.requests)
        )
