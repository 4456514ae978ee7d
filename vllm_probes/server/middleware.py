"""Opens a `Call` for each HTTP request, and sees its response out."""

import json
import re
import secrets
from functools import partial
from typing import TYPE_CHECKING

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..request.call import CALL, Call
from ..request.request import Origin, RoutedRequest, Status
from ..request.served import ServedDeployment
from .dialects import CLASSIFY_PATH, ROUTED_PATHS, Dialect, dialect_of
from .dialects.responses import Responses
from .errors import error_response
from .gate import Gate
from .handoff import HandoffRun
from .reporter import Reporter

if TYPE_CHECKING:
    from .service import Service

HEALTH_PATH = "/health_generate"
MAX_USER_LENGTH = 512
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class ProbesMiddleware:
    def __init__(self, app: ASGIApp, service: "Service") -> None:
        self.app, self.service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        service, path = self.service, get_route_path(scope)
        if path not in ROUTED_PATHS or scope["method"] != "POST":
            if path.startswith("/metrics"):
                service.metrics.publish()
            return await self._answer_unrouted(path, scope, receive, send)
        if (content := await _read_body(receive)) is None:
            return None
        try:
            body = json.loads(content)  # As vLLM will read it, so that both see the same fields.
        except (ValueError, RecursionError):
            body = None
        if service.canaries.are_due:
            await service.canaries.run()
        dialect = dialect_of(path, body if isinstance(body, dict) else {})  # vLLM words the error.
        call = self._open_call(scope, dialect, only_decides=path == CLASSIFY_PATH)
        gate = Gate(Reporter(call, dialect), send, edits_body=not call.only_decides)
        if call.obstacle and call.must_be_routed:
            self._unadmitted(call).reject(call.obstacle)
            return await self._reject(call, scope, receive, send)
        try:
            await self._answer_routed(call, gate, scope, _replay(content, receive))
            if not gate.is_open and not call.rejection and gate.is_handed_off():
                again = partial(self._answer_again, scope)
                await HandoffRun(service, gate, _answer_id(scope), Headers(scope=scope), again).run(receive)
        finally:
            for request in call.requests if call.hands_off else ():
                if request.awaits_handoff:
                    request.end_handoff("abort")
        return None

    def _open_call(self, scope: Scope, dialect: Dialect, only_decides: bool) -> Call:
        served, headers, user = self.service.front_end.served, dict(scope["headers"]), dialect.user
        trace = _TRACEPARENT.match(headers[b"traceparent"]) if b"traceparent" in headers else None
        call = Call(
            served.root,
            user=user[:MAX_USER_LENGTH] if isinstance(user, str) else None,
            trace_id=trace[1].decode() if trace else None,
            only_decides=only_decides,
            demands_format=dialect.demands_format,
            obstacle=dialect.obstacle,
            template_options=dialect.template_options,
            messages=dialect.messages if self.service.needs_messages else None,
        )
        if served.names is not None:
            _assign_tenant(call, served, headers, dialect)
        call.hands_off = bool(call.policy.handoffs)
        return call

    def _unadmitted(self, call: Call) -> RoutedRequest:
        """Stands in the audit log for a request that never came as far as having a prompt."""
        origin = Origin(0, messages=call.messages)
        return RoutedRequest(f"refused-{secrets.token_hex(8)}", call, origin, [], self.service.front_end.observe)

    async def _answer_routed(self, call: Call, gate: Gate, scope: Scope, receive: Receive) -> None:
        """Also ends whatever vLLM turned away, or dropped with its client, before it reached the engine."""
        has_failed, dialect = True, gate.reporter.dialect
        try:
            await self._answer(call, gate, scope, receive)
            has_failed = any(gate.held)
        finally:
            for request in call.requests or [self._unadmitted(call)]:
                if not request.is_queued and request.status is not Status.ENDED:
                    error = _rejection(gate) if has_failed else None
                    request.end_unanswered("rejected" if has_failed else "abort", error)
        if self.service.stored and isinstance(dialect, Responses) and call.requests:
            self.service.stored.remember(_answer_id(scope), dialect.body)

    async def _answer(self, call: Call, gate: Gate, scope: Scope, receive: Receive) -> None:
        token = CALL.set(call)
        try:
            await self.app(scope, receive, gate.send)
        except Exception:
            if gate.is_open or not call.rejection:
                raise
        finally:
            CALL.reset(token)
        if call.rejection and not gate.is_open:
            await self._reject(call, scope, receive, gate.forward)

    async def _answer_again(self, scope: Scope, call: Call, dialect: Dialect, receive: Receive, send: Send) -> None:
        """For a prompt whose hand-off failed."""
        path = f"{scope.get('root_path', '')}/v1{dialect.path}"
        own, gate = {**scope, "path": path, "raw_path": path.encode()}, Gate(Reporter(call, dialect), send)
        await self._answer_routed(call, gate, own, _replay(json.dumps(dialect.body).encode(), receive))

    async def _answer_unrouted(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        """If such a request reaches the engine, it is refused there. So is any that vLLM adds later."""
        is_health = path == HEALTH_PATH
        call = Call(
            self.service.front_end.served.root,
            obstacle=f"{path[:100]} is not routed",
            is_exempt=is_health,
            is_traffic=not is_health,
        )
        await self._answer(call, Gate(Reporter(call, Dialect({})), send, edits_body=False, waits=False), scope, receive)

    async def _reject(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        status = 503 if call.is_unavailable or self.service.front_end.fault else 400
        await error_response(call.rejection or "", status)(scope, receive, send)


def _assign_tenant(call: Call, served: ServedDeployment, headers: dict[bytes, bytes], dialect: Dialect) -> None:
    """With a header, that alone says: a client chooses `model` freely."""
    if served.header:
        name = call.cache_owner = headers.get(served.header.encode(), b"").decode(errors="replace")
    else:
        name, call.cache_owner = str(dialect.body.get("model")), ""
    if name not in (served.names or ()):
        return
    call.tenant = call.cache_owner = name
    if name in served.tenants:
        call.policy = served.tenants[name]
    else:
        call.obstacle = "its tenant has no valid policy yet"
        call.is_unavailable = served.root.file.mode != "shadow"


def _rejection(gate: Gate) -> str:
    """Not the server's own words, which may quote the prompt. A stream reports its error under the status 200."""
    status = gate.start.get("status", 200)
    return "the request was rejected" + ("" if status == 200 else f" with a {status}")


def _answer_id(scope: Scope) -> str:
    """The id that vLLM gave its answer to a request that reached the engine."""
    return scope["state"]["request_metadata"].request_id


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client has gone."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


def _replay(content: bytes, receive: Receive) -> Receive:
    first = [{"type": "http.request", "body": content, "more_body": False}]

    async def replay() -> Message:
        return first.pop() if first else await receive()

    return replay
