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
from ..request.request import Origin, RoutedRequest
from .dialects import CLASSIFY_PATH, ROUTED_PATHS, Dialect, dialect_of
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
        if not isinstance(body, dict):  # vLLM words the error.
            return await self._answer_unrouted(path, scope, _replay(content, receive), send)
        if service.canaries.are_due:
            await service.canaries.run()
        dialect = dialect_of(path, body)
        call = self._open_call(scope, dialect, only_decides=path == CLASSIFY_PATH)
        gate = Gate(Reporter(call, dialect), send, edits_body=not call.only_decides)
        if call.obstacle and (call.only_decides or call.policy.file.changes_answers):
            origin = Origin(0, messages=call.messages)
            RoutedRequest(f"refused-{secrets.token_hex(8)}", call, origin, [], service.front_end.observe).reject(
                call.obstacle
            )
            return await self._reject(call, scope, receive, send)
        try:
            await self._answer(call, gate, scope, _replay(content, receive))
            if not gate.is_open and not call.rejection and gate.is_handed_off():
                await HandoffRun(
                    service.upstreams, gate, Headers(scope=scope), partial(self._answer_again, scope, receive)
                ).run(receive)
        finally:
            for request in call.requests if call.hands_off else ():
                if request.awaits_handoff:
                    request.end_handoff("abort")
        return None

    def _open_call(self, scope: Scope, dialect: Dialect, only_decides: bool) -> Call:
        served, headers = self.service.front_end.served, dict(scope["headers"])
        tenant = None
        if served.tenants:
            named = headers.get(served.header.encode()) if served.header else None
            name = dialect.body.get("model") if named is None else named.decode(errors="replace")
            tenant = name if isinstance(name, str) and name in served.tenants else None
        policy, user = served.root if tenant is None else served.tenants[tenant], dialect.user
        trace = _TRACEPARENT.match(headers[b"traceparent"]) if b"traceparent" in headers else None
        return Call(
            policy,
            tenant,
            user[:MAX_USER_LENGTH] if isinstance(user, str) else None,
            trace[1].decode() if trace else None,
            only_decides,
            dialect.demands_format,
            dialect.obstacle,
            template_options=dialect.template_options,
            messages=dialect.messages if self.service.audits_prompts else None,
            hands_off=bool(policy.handoffs),
        )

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

    async def _answer_again(self, scope: Scope, receive: Receive, call: Call, dialect: Dialect, send: Send) -> None:
        """For a prompt whose hand-off failed."""
        path = f"{scope.get('root_path', '')}/v1{dialect.path}"
        own = {**scope, "path": path, "raw_path": path.encode()}
        await self._answer(
            call, Gate(Reporter(call, dialect), send), own, _replay(json.dumps(dialect.body).encode(), receive)
        )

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
        await error_response(call.rejection or "", 503 if self.service.front_end.fault else 400)(scope, receive, send)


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
