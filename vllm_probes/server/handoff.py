"""Answers the prompts of one HTTP request that were handed off, once the local request has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import aiohttp
from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Send

from ..core.json_text import to_json
from ..request.call import Call
from ..request.request import RoutedRequest, Status
from ..routing.actions import Handoff
from .dialects import Dialect, Payload
from .dialects.responses import Responses
from .errors import error_of
from .events import DONE, Event, as_payload, read_events
from .gate import Gate
from .merging import merge
from .reporter import Reporter
from .upstream import MAX_HOPS, UpstreamError, hops_of, loop_error

if TYPE_CHECKING:
    from .service import Service

_JSON, _STREAM = "application/json", "text/event-stream; charset=utf-8"


@dataclass
class HandoffRun:
    service: "Service"
    local: Gate  # Holds this server's own response, which has nothing for the prompts that were handed off.
    answer_id: str  # That response's, which the audit log and vLLM's store know.
    headers: Headers
    answer_here: Callable[[Call, Dialect, Receive, Send], Awaitable[None]]
    disconnect: "asyncio.Task[Message]" = field(init=False)

    async def run(self, receive: Receive) -> None:
        local, requests = self.local, self.local.reporter.requests
        self.disconnect = asyncio.create_task(_disconnect(receive))
        try:
            await (self._forward(requests[0], local.forward) if len(requests) == 1 else self._forward_each(requests))
        finally:
            self.disconnect.cancel()

    async def _forward_each(self, requests: list[RoutedRequest]) -> None:
        """Each prompt goes its own way, and the answers are sent together."""
        local, away = self.local, {request: _Recording() for request in requests if request.awaits_handoff}
        await asyncio.gather(*(self._forward(request, each.send) for request, each in away.items()))
        if self.disconnect.done():
            return
        if failed := next((each for each in away.values() if each.start["status"] != 200), None):
            await local.forward(failed.start)
            await local.forward(_body(failed.body))
        else:
            bodies = {request.origin.number: each.body for request, each in away.items()}
            await local.open(merge(b"".join(local.held), bodies, requests[0].choices, local.is_stream))

    async def _forward(self, request: RoutedRequest, send: Send) -> None:
        to, dialect = request.action, self.local.reporter.dialect.single(request.origin.number)
        assert isinstance(to, Handoff) and request.verdict
        gate = Gate(Reporter(replace(request.call, requests=[request]), dialect), send)
        # These two never get a local answer: they are up to the client, who must not get past the route.
        if hops_of(self.headers) >= MAX_HOPS:
            return await self._fail(request, gate, loop_error(self.headers))
        if not self.service.is_authorised(self.headers):  # vLLM itself asks for no key on /invocations.
            return await self._fail(request, gate, UpstreamError("it needs this server's API key", 401))
        asking = asyncio.create_task(self._ask(request, to, gate))
        try:
            await asyncio.wait([asking, self.disconnect], return_when=asyncio.FIRST_COMPLETED)
            return asking.result() if asking.done() else None
        except UpstreamError as error:
            if gate.is_open or not to.falls_back:
                return await self._fail(request, gate, error)
        finally:
            asking.cancel()
        call = replace(request.call, requests=[], prompts=0, has_ended_choice=False, staying={0: request.verdict})
        request.status = Status.ENDED  # The local answer takes its place in the audit log.
        # vLLM must hear of a disconnect itself: cancelling its handler from outside would leave the engine generating.
        await self.answer_here(call, dialect, lambda: asyncio.shield(self.disconnect), send)
        request.decision = call.requests[0].decision if call.requests else request.decision
        return None

    async def _ask(self, request: RoutedRequest, to: Handoff, gate: Gate) -> None:
        dialect = gate.reporter.dialect
        async with self.service.upstreams.post(to, dialect.path, self._body_for(to, dialect), self.headers) as response:
            if response.status != 200:  # The client's own fault, in that server's words.
                gate.start, content = _start(response.status, _JSON), await response.read()
                _end(request, "rejected", f"the other server answered {response.status}")
                await gate.open(content)
            elif response.content_type == "text/event-stream":
                await self._relay_stream(request, response, gate)
            else:
                gate.start, payload = _start(200, _JSON), as_payload(await response.read())
                if dialect.is_error(payload):
                    raise UpstreamError("the other server's answer is an error")
                self._adopt(request, dialect, payload, is_whole=True)
                _end(request, "handoff")
                await gate.open(to_json(payload))

    async def _relay_stream(self, request: RoutedRequest, response: aiohttp.ClientResponse, gate: Gate) -> None:
        dialect, unfinished = gate.reporter.dialect, request.choices
        gate.start, gate.is_stream = _start(200, _STREAM), True
        async for event in read_events(response.content.iter_any()):
            if (payload := event.payload) is not None:
                if event.name == b"error" or dialect.is_error(payload):
                    if not gate.is_open:
                        raise UpstreamError("the other server's answer is an error")
                    _end(request, "error", "the other server's answer ended in an error")
                is_final = dialect.is_final(payload)
                unfinished -= is_final
                self._adopt(request, dialect, payload, is_whole=is_final)
                event = Event.of(event.name, payload)
            elif not gate.is_open:
                continue
            elif event.data == DONE:
                unfinished = 0
            if unfinished <= 0:  # The client may hang up on this event.
                _end(request, "handoff")
            if gate.is_open:
                await gate.send(_body(bytes(event), has_more=True))
            else:
                await gate.open(bytes(event), has_more=True)
        if request.status is not Status.ENDED:
            raise UpstreamError(f"the other server's answer {'ended early' if gate.is_open else 'is empty'}")
        await gate.forward(_body(b""))

    def _body_for(self, to: Handoff, dialect: Dialect) -> Payload:
        body = dialect.body if to.shares_tokenizer else dialect.without_token_ids(self.service.front_end.renderer)
        if isinstance(dialect, Responses) and self.service.stored:
            body = self.service.stored.with_history(body)
        body = {name: value for name, value in body.items() if name != "kv_transfer_params"}
        return body | ({"model": to.model} if to.model else {})

    def _adopt(self, request: RoutedRequest, dialect: Dialect, payload: Payload, is_whole: bool) -> None:
        """Gives the other server's answer, or an event of it, the id of our own."""
        if not (answer := dialect.answer_in(payload)):
            return
        request.upstream_id, answer["id"] = str(answer["id"]), self.answer_id
        if isinstance(dialect, Responses) and self.service.stored:
            answer["previous_response_id"] = dialect.body.get("previous_response_id")
            if is_whole:
                self.service.stored.replace(self.answer_id, answer)

    async def _fail(self, request: RoutedRequest, gate: Gate, cause: UpstreamError) -> None:
        _end(request, "error", str(cause))
        error = error_of(f"vllm-probes: the hand-off failed: {cause}", cause.status)
        if gate.is_open:
            await gate.forward(_body(bytes(Event.of(*gate.reporter.dialect.error_event(error)))))
        else:
            gate.start, gate.is_stream = _start(cause.status, _JSON, cause.headers), False
            await gate.open(to_json({"type": "error", "error": error}))


def _end(request: RoutedRequest, outcome: str, cause: str | None = None) -> None:
    """The first ending counts."""
    if cause and request.decision and request.status is not Status.ENDED:
        request.decision.error = f"the hand-off failed: {cause}"
    request.end_handoff(outcome)


class _Recording:
    start: Message
    body = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.start = message
        self.body += message.get("body", b"")


def _start(status: int, content_type: str, headers: Mapping[str, str] | None = None) -> Message:
    raw = Headers({"content-type": content_type, **(headers or {})}).raw
    return {"type": "http.response.start", "status": status, "headers": raw}


def _body(content: bytes, has_more: bool = False) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": has_more}


async def _disconnect(receive: Receive) -> Message:
    while (message := await receive())["type"] != "http.disconnect":
        pass
    return message
