"""Answers the prompts of one HTTP request that were handed off, once the local request has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from starlette.types import Message, Receive, Send

from ..request.call import Call
from ..request.request import RoutedRequest, Status
from ..routing.actions import Handoff
from .dialects import Dialect, Payload
from .dialects.base import children
from .errors import error_of
from .gate import Gate
from .reporter import Reporter, as_event, decode, encode
from .upstream import LOOP_STATUS, MAX_HOPS, LoopError, UpstreamError, Upstreams, hops_of, whole_events

_DONE = b"data: [DONE]\n\n"


@dataclass
class HandoffRun:
    upstreams: Upstreams
    local: Gate  # Holds this server's own response, which has nothing for the prompts that were handed off.
    headers: Mapping[str, str]
    answer_here: Callable[[Call, Dialect, Send], Awaitable[None]]

    async def run(self, receive: Receive) -> None:
        requests = self.local.reporter.requests
        work = (
            self._merge(requests)
            if self.local.reporter.dialect.single(0) is not self.local.reporter.dialect
            else self._forward(requests[0], self.local.forward)
        )
        answering, listening = asyncio.ensure_future(work), asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            listening.cancel()

    async def _forward(self, request: RoutedRequest, send: Send) -> None:
        to, dialect = request.action, self.local.reporter.dialect.single(request.origin.number)
        assert isinstance(to, Handoff) and request.decision and request.verdict
        gate = Gate(Reporter(replace(request.call, requests=[request]), dialect), send)
        # Never a local answer: a client can set the header, and must not get past the route with it.
        if hops_of(self.headers) >= MAX_HOPS:
            return await self._fail(request, gate, LoopError())
        try:
            async with self.upstreams.post(to, dialect, self.headers) as response:
                gate.is_stream = response.content_type == "text/event-stream"
                gate.start = _start(
                    response.status, b"text/event-stream; charset=utf-8" if gate.is_stream else b"application/json"
                )
                if not gate.is_stream:
                    await gate.open(await response.read())
                    return request.end_handoff("handoff")
                async for events in whole_events(response):
                    await (
                        gate.send(_body(events, has_more=True)) if gate.is_open else gate.open(events, has_more=True)
                    )
                if not gate.is_open:
                    raise UpstreamError("the other server's answer is empty")
            request.end_handoff("handoff")
            return await send(_body(b""))
        except UpstreamError as error:
            if gate.is_open or not to.falls_back:
                return await self._fail(request, gate, error)
        call = replace(request.call, requests=[], prompts=0, has_ended_choice=False, staying={0: request.verdict})
        request.status = Status.ENDED  # The local answer takes its place in the audit log.
        await self.answer_here(call, dialect, send)
        request.decision = call.requests[0].decision if call.requests else request.decision
        return None

    async def _fail(self, request: RoutedRequest, gate: Gate, cause: UpstreamError) -> None:
        # Each server of a loop tells the one before it, and the first tells the client.
        status = LOOP_STATUS if isinstance(cause, LoopError) and hops_of(self.headers) else 502
        assert request.decision is not None
        request.decision.error = f"the hand-off failed: {cause}"
        request.end_handoff("error")
        error = error_of(f"vllm-probes: {request.decision.error}", status)
        if gate.is_open:
            await gate.forward(_body(as_event(*gate.reporter.dialect.error_event(error)) + b"\n\n"))
        else:
            gate.start, gate.is_stream = _start(status, b"application/json"), False
            await gate.open(encode({"type": "error", "error": error}))

    async def _merge(self, requests: list[RoutedRequest]) -> None:
        """Each prompt goes its own way, and the answers are sent together."""
        local, choices = self.local, requests[0].choices
        away = {request.origin.number: request for request in requests if request.awaits_handoff}
        recordings = {index: _Recording() for index in away}
        await asyncio.gather(*(self._forward(away[index], each.send) for index, each in recordings.items()))
        if failed := next((each for each in recordings.values() if each.status != 200), None):
            local.start, local.is_stream = _start(failed.status, b"application/json"), False
            return await local.open(failed.body)

        def is_here(choice: Payload) -> bool:
            return int(str(choice["index"])) // choices not in away

        own = _payloads(b"".join(local.held), local.is_stream)
        theirs = [
            (index, payload) for index, each in recordings.items() for payload in _payloads(each.body, local.is_stream)
        ]
        for index, payload in theirs:
            for choice in children(payload.get("choices")):
                choice["index"] = index * choices + int(str(choice["index"]))
            # The prompt was counted here already.
            if (usage := children(payload.get("usage"))) and not (local.is_stream and payload.get("choices")):
                for total in children(own[-1].get("usage")):
                    for name in ("completion_tokens", "total_tokens"):
                        total[name] = int(str(total[name])) + int(str(usage[0].get("completion_tokens", 0)))
        if local.is_stream:
            events = [payload for _, payload in theirs if payload.get("choices") or "error" in payload]
            events += [payload for payload in own if all(map(is_here, children(payload.get("choices"))))]
            return await local.open(b"".join(as_event(b"", event) + b"\n\n" for event in events) + _DONE)
        merged = [
            *filter(is_here, children(own[0]["choices"])),
            *(choice for _, payload in theirs for choice in children(payload.get("choices"))),
        ]
        return await local.open(
            encode(own[0] | {"choices": sorted(merged, key=lambda choice: int(str(choice["index"])))})
        )


class _Recording:
    status, body = 0, b""

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")


def _payloads(body: bytes, is_stream: bool) -> list[Payload]:
    lines = [line.removeprefix(b"data: ") for line in body.split(b"\n")] if is_stream else [body.strip()]
    return [decode(line) for line in lines if line.startswith(b"{")]


def _start(status: int, content_type: bytes) -> Message:
    return {"type": "http.response.start", "status": status, "headers": [(b"content-type", content_type)]}


def _body(content: bytes, has_more: bool = False) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": has_more}


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
