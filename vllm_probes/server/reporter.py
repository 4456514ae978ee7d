"""Adds the decision to a response: to its headers, and to its body or its events."""

from urllib.parse import quote

from ..core.json_text import to_json
from ..request.call import Call
from ..request.request import RoutedRequest
from ..routing.decision import Decision
from ..routing.router import NO_ROUTE
from .dialects import Dialect, Payload
from .dialects.base import children
from .events import Event, as_payload, split_events

RawHeaders = list[tuple[bytes, bytes]]


class Reporter:
    def __init__(self, call: Call, dialect: Dialect) -> None:
        self.call, self.dialect, self.file = call, dialect, call.policy.file
        self.announced: set[RoutedRequest] = set()
        self.is_passing = False  # Nothing is left to change before a choice ends.

    @property
    def requests(self) -> list[RoutedRequest]:
        """By prompt. An API of one prompt may ask the engine several times, for beam search or its own tools."""
        requests = self.call.requests
        if len(requests) > 1 and self.dialect.single(0) is self.dialect:
            return requests[-1:]
        return requests if len(requests) < 2 else sorted(requests, key=lambda request: request.origin.number)

    def headers(self) -> RawHeaders:
        """Of the first prompt."""
        decision = self.requests[0].decision if self.call.requests else None
        if decision is None or self.file.expose == "none":
            return []
        route = quote(decision.route, " !\"#$&'()*+,/:;<=>?@[]").strip() if decision.route else NO_ROUTE
        return [(b"x-probes-route", route.encode()), (b"x-probes-action", decision.action.encode())]

    def report(self, request: RoutedRequest) -> Payload:
        return (request.decision or Decision()).report(scores=self.file.expose == "scores")

    def whole(self, content: bytes) -> bytes:
        requests, is_exposed = self.requests, self.file.expose != "none"
        first = requests[0].decision or Decision()
        if len(requests) == 1 and not (first.refusal or first.stopped_by or requests[0].awaits_handoff):
            # The usual case needs no parsing.
            return b'%s,"probes":%s}' % (content[:-1], to_json(self.report(requests[0]))) if is_exposed else content
        payload = as_payload(content)
        payload.pop("probes", None)  # Another server's.
        for choice in children(payload.get("choices")) or [payload]:
            request = _owner(choice, requests)
            self.dialect.reshape(choice, request.decision or Decision())
            if len(requests) > 1 and is_exposed:
                choice["probes"] = self.report(request)
        if is_exposed:
            payload["probes"] = list(map(self.report, requests)) if len(requests) > 1 else self.report(requests[0])
        return to_json(payload)

    def events(self, chunk: bytes) -> bytes:
        """`chunk` holds whole server-sent events, as vLLM sends them."""
        if self.is_passing and not (self.call.has_ended_choice and (self.file.monitors or self.dialect.repeats_answer)):
            return chunk
        requests = self.requests
        return b"".join(bytes(self._event(event, requests)) for event in split_events(chunk)) if requests else chunk

    def _event(self, event: Event, requests: list[RoutedRequest]) -> Event:
        if (payload := event.payload) is None:
            return event
        dialect = self.dialect
        choice = (children(payload.get("choices")) or [payload])[0]
        request = _owner(choice, requests)
        if (decision := request.decision) is None or payload.get("error"):
            return event
        is_final = dialect.is_final(payload)
        is_first = request not in self.announced and (is_final or dialect.carries_text(payload))
        dialect.reshape(choice, decision)
        payload.pop("probes", None)
        if self.file.expose != "none" and (is_first or is_final):
            report = self.report(request)
            if is_first or self.file.monitors:
                payload["probes"] = report
            for response in children(payload.get("response")) if is_final else ():
                response["probes"] = report
        if is_first:
            self.announced.add(request)
            is_plain = not any(each.awaits_handoff or each.decision and each.decision.refusal for each in requests)
            self.is_passing = is_plain and len(self.announced) >= len(requests)
        return Event.of(event.name and str(payload.get("type")).encode(), payload)


def _owner(choice: Payload, requests: list[RoutedRequest]) -> RoutedRequest:
    index = choice.get("index")
    prompt = index // requests[0].choices if isinstance(index, int) and len(requests) > 1 else 0
    return next((request for request in requests[prompt::-1] if request.origin.number <= prompt), requests[0])
