"""Sends a request to the server that a route names, and says how that failed."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from urllib.parse import urlsplit

import aiohttp
from requests.utils import get_environ_proxies, prepend_scheme_if_needed

from ..core.json_text import to_json
from ..routing.actions import Handoff
from .dialects import Payload

logger = logging.getLogger("vllm.probes")
HOPS, MAX_HOPS, LOOP_STATUS = "x-probes-hops", 3, 508
_FORWARDED = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")  # Never a credential.
_CLIENTS_FAULTS = (400, 413, 422)
_BUSY = (429, 503, 529)  # Clients back off on these, for as long as the next say.
_RETRY_HEADERS = ("retry-after", "retry-after-ms")


class UpstreamError(Exception):
    """Its message, status and headers are for the client, so they hold no address."""

    def __init__(self, message: str, status: int = 502, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


def loop_error(received: Mapping[str, str]) -> UpstreamError:
    """Each server of a loop tells the one before it, and the first tells the client."""
    return UpstreamError("the hand-offs form a loop", LOOP_STATUS if hops_of(received) else 502)


def require_key(handoff: Handoff) -> None:
    if handoff.api_key_env and not os.environ.get(handoff.api_key_env):
        raise ValueError(f"the hand-off to {handoff.url} needs the environment variable {handoff.api_key_env}")


def hops_of(headers: Mapping[str, str]) -> int:
    hops = headers.get(HOPS, "0")
    return int(hops) if len(hops) == 1 and hops in "0123456789" else MAX_HOPS


@lru_cache(1024)
def proxy_for(url: str) -> str | None:
    """By HTTP_PROXY, HTTPS_PROXY and NO_PROXY. aiohttp's own `trust_env` would send credentials from ~/.netrc too."""
    proxy = get_environ_proxies(url).get(urlsplit(url).scheme)
    return proxy and prepend_scheme_if_needed(proxy, "http")


class Upstreams:
    def __init__(self) -> None:
        # Connections are kept, and one client's cookies must not reach the next.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4), cookie_jar=aiohttp.DummyCookieJar()
        )

    @asynccontextmanager
    async def post(
        self, to: Handoff, path: str, body: Payload, received: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which cancels the request there."""
        headers = {name: received[name] for name in _FORWARDED if name in received}
        headers |= {"content-type": "application/json", HOPS: str(hops_of(received) + 1)}
        if to.api_key_env:
            headers["authorization"] = f"Bearer {os.environ.get(to.api_key_env, '')}"
        try:
            async with self.session.post(
                to.url + path,
                data=to_json(body),
                headers=headers,
                proxy=proxy_for(to.url),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=min(to.timeout, 10), sock_read=to.timeout),
            ) as response:
                _check_status(response, received)
                yield response
        except (UpstreamError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Not its repr, which may list the request's headers and so the key.
            logger.error("vllm-probes: the hand-off to %s failed: %s: %s", to.url, type(error).__name__, error)
            if isinstance(error, UpstreamError):
                raise
            causes = {
                TimeoutError: "the other server timed out",
                aiohttp.ClientError: "the connection to the other server failed",
                ValueError: "the other server's answer is not JSON",
            }
            raise UpstreamError(next(cause for kind, cause in causes.items() if isinstance(error, kind))) from None


def _check_status(response: aiohttp.ClientResponse, received: Mapping[str, str]) -> None:
    status, message = response.status, f"the other server answered {response.status}"
    if status == LOOP_STATUS:
        raise loop_error(received)
    if status in _BUSY:
        waits = {name: response.headers[name] for name in _RETRY_HEADERS if name in response.headers}
        raise UpstreamError(message, status, {name: wait for name, wait in waits.items() if wait.isascii()})
    if status != 200 and status not in _CLIENTS_FAULTS:
        raise UpstreamError(message)
