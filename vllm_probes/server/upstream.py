"""Sends a request to the server that a route names, and reads its answer."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

from ..routing.actions import Handoff
from .dialects import Dialect
from .reporter import encode

logger = logging.getLogger("vllm.probes")
HOPS, MAX_HOPS, LOOP_STATUS = "x-probes-hops", 3, 508
_FORWARDED = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")  # Never a credential.
_CLIENTS_FAULTS = (400, 413, 422)


class UpstreamError(Exception):
    """Its message is for the client, so it holds no address."""


class LoopError(UpstreamError):
    def __init__(self, message: str = "the hand-offs form a loop") -> None:
        super().__init__(message)


def require_key(handoff: Handoff) -> None:
    if handoff.api_key_env and not os.environ.get(handoff.api_key_env):
        raise ValueError(f"the hand-off to {handoff.url} needs the environment variable {handoff.api_key_env}")


def hops_of(headers: Mapping[str, str]) -> int:
    hops = headers.get(HOPS, "0")
    return int(hops) if len(hops) == 1 and hops in "0123456789" else MAX_HOPS


class Upstreams:
    def __init__(self) -> None:
        # Connections are kept, and one client's cookies must not reach the next.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4), cookie_jar=aiohttp.DummyCookieJar()
        )

    @asynccontextmanager
    async def post(
        self, to: Handoff, dialect: Dialect, received: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which cancels the request there."""
        body = {name: value for name, value in dialect.body.items() if name != "kv_transfer_params"}
        headers = {name: received[name] for name in _FORWARDED if name in received}
        headers |= {"content-type": "application/json", HOPS: str(hops_of(received) + 1)}
        if to.api_key_env:
            headers["authorization"] = f"Bearer {os.environ.get(to.api_key_env, '')}"
        try:
            async with self.session.post(
                to.url + dialect.path,
                data=encode(body | ({"model": to.model} if to.model else {})),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=min(to.timeout, 10), sock_read=to.timeout),
            ) as response:
                if response.status == LOOP_STATUS:
                    raise LoopError
                if response.status != 200 and response.status not in _CLIENTS_FAULTS:
                    raise UpstreamError(f"the other server answered {response.status}")
                yield response
        except (UpstreamError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            logger.error("vllm-probes: the hand-off to %s failed: %r", to.url, error)
            if isinstance(error, UpstreamError):
                raise
            causes = {
                TimeoutError: "the other server timed out",
                aiohttp.ClientError: "the connection to the other server failed",
                ValueError: "the other server's answer is not JSON",
            }
            raise UpstreamError(next(cause for kind, cause in causes.items() if isinstance(error, kind))) from None


async def whole_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The network may cut a stream anywhere."""
    rest = b""
    async for chunk in response.content.iter_any():
        events, end, rest = (rest + chunk).replace(b"\r\n", b"\n").rpartition(b"\n\n")
        if end:
            yield events + end
    if rest.strip():
        yield rest + b"\n\n"
