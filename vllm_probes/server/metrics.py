"""Prometheus metrics, served on vLLM's /metrics. Every label value comes from the policy, never from a client."""

import asyncio
import collections
import os
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from prometheus_client import Counter, Gauge, Histogram

from ..request.request import RoutedRequest
from ..request.served import ServedDeployment
from ..routing.decision import Decision
from ..routing.router import NO_ROUTE

# Scores of the default recipe are log-odds, and the threshold is at zero.
SCORE_BUCKETS = (-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16)
PUBLISH_SECONDS = 1.0  # For other API servers' scrapes. This one's own are always current.
Series = tuple[Counter, tuple[str, ...]]


@cache
def _labelled[Metric: (Counter, Histogram)](metric: Metric, *labels: str) -> Metric:
    return metric.labels(*labels) if labels else metric


class Metrics:
    """A request only joins a list. The counting is done for many at once.

    Anyone can read /metrics before and after a request, so what a policy hides from clients is not counted at all.
    """

    def __init__(self, served: ServedDeployment) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"vllm_probes_{name}", meaning, labels)

        self.requests = counter("requests", "Prompts that ended, however they did.")
        self.decisions = counter(
            "decisions", "Prompts by the route that won, or would have.", "route", "action", "mode", "tenant"
        )
        self.sticky = counter("sticky", "Prompts that kept the route of an earlier turn.", "route", "tenant")
        self.handoffs = counter("handoffs", "Hand-offs, by how they ended.", "route", "outcome", "tenant")
        self.steered = counter(
            "steered", "Prompts that a steer entry applied to, or would have.", "name", "mode", "tenant"
        )
        self.monitors = counter("monitors_fired", "Prompts whose answer fired a monitor.", "name", "mode", "tenant")
        self.errors = counter("errors", "Prompts that could not be routed or scored.", "kind")
        self.long_prompts = counter("long_prompts", "Prompts longer than any that a probe was calibrated on.")
        self.media_prompts = counter("media_prompts", "Prompts whose images or audio went unscored.")
        self.dropped = counter("audit_dropped", "Audit lines lost to a slow or full disk.")
        self.reload_failures = counter("policy_reload_failures", "Policy edits that were not applied whole.", "reason")
        self.scores = Histogram(
            "vllm_probes_score", "Probe scores; a probe fires from zero up.", ["probe"], buckets=SCORE_BUCKETS
        )
        self.version = Gauge(
            "vllm_probes_policy_info", "1 for the policy in use.", ["digest"], multiprocess_mode="livemax"
        )
        self.stale = Gauge(
            "vllm_probes_policy_stale", "1 while a policy on disk is not in use.", multiprocess_mode="livemax"
        )
        # Series that start at zero let `increase` see their first event.
        for kind in ("score", "unroutable", "rejected"):
            self.errors.labels(kind)
        for reason in ("invalid", "needs_restart"):
            self.reload_failures.labels(reason)
        for name in served.root.policy.probes if served.root.file.metrics_exposure == "scores" else ():
            self.scores.labels(name)
        self.ended: list[RoutedRequest] = []
        self.observe = self.ended.append
        self.digest = served.deployment.digest
        self.serving(self.digest, is_stale=False)

    def serving(self, digest: str, is_stale: bool) -> None:
        if digest != self.digest:
            self.version.labels(self.digest).set(0)
            if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:  # Series shared between processes cannot be removed.
                self.version.remove(self.digest)
        self.digest = digest
        self.version.labels(digest).set(1)
        self.stale.set(is_stale)

    async def keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            self.publish()

    def publish(self) -> None:
        if not self.ended:
            return
        series: list[Series] = []
        decisions = []
        self.requests.inc(len(self.ended))
        for request in self.ended:
            if (decision := request.decision) is None:  # Aborted before it was scored.
                continue
            if decision.error and not request.awaits_handoff:
                kind = (
                    "score" if request.rules else "rejected" if "rejected" in request.finish_reasons else "unroutable"
                )
                series.append((self.errors, (kind,)))
            if request.is_uncalibrated_length:
                series.append((self.long_prompts, ()))
            if request.has_media:
                series.append((self.media_prompts, ()))
            if (exposure := request.call.policy.file.metrics_exposure) != "none":
                series += self._outcomes(request, decision)
            if exposure == "scores":
                decisions.append(decision)
        self.ended.clear()
        self._count(series, decisions)

    def _outcomes(self, request: RoutedRequest, decision: Decision) -> Iterator[Series]:
        policy, tenant, route = request.call.policy, request.call.tenant or "", decision.route or NO_ROUTE
        # A shadow policy counts each prompt once. An enforcing one adds what its shadow routes would have done.
        if decision.shadow_route:
            yield self.decisions, (decision.shadow_route, policy.kinds[decision.shadow_route], "shadow", tenant)
        is_shadow = policy.file.is_shadow
        if decision.action != "error" and not (is_shadow and decision.shadow_route):
            yield self.decisions, (route, decision.action, "shadow" if is_shadow else "enforce", tenant)
        if decision.sticky:
            yield self.sticky, (decision.route or decision.shadow_route or NO_ROUTE, tenant)
        if request.awaits_handoff or decision.fallback:
            outcome = "local" if decision.fallback else request.finish_reasons[0].replace("handoff", "answered")
            yield self.handoffs, (route, outcome, tenant)
        if policy.file.steer or policy.file.monitors:
            for counter, mode, names in (
                (self.steered, "enforce", decision.steered),
                (self.steered, "shadow", decision.shadow_steered),
                (self.monitors, "enforce", decision.monitors),
                (self.monitors, "shadow", decision.shadow_monitors),
            ):
                yield from ((counter, (name, mode, tenant)) for name in names)

    def _count(self, series: Sequence[Series], decisions: Sequence[Decision]) -> None:
        for (counter, labels), count in collections.Counter(series).items():
            _labelled(counter, *labels).inc(count)
        by_probes: dict[int, list[Decision]] = collections.defaultdict(list)
        for decision in decisions:
            by_probes[id(decision.names)].append(decision)
        for own in by_probes.values():
            names, width = own[0].names, len(SCORE_BUCKETS) + 1
            scores = np.frombuffer(b"".join([decision.values for decision in own])).reshape(len(own), len(names))
            cells = np.searchsorted(SCORE_BUCKETS, scores) + width * np.arange(len(names))
            counts = np.bincount(cells[np.isfinite(scores)], minlength=width * len(names)).reshape(-1, width)
            # A histogram has no public way to take many values at once.
            histograms = [_labelled(self.scores, name) for name in names]
            for histogram, total in zip(histograms, scores.sum(0, where=np.isfinite(scores)).tolist(), strict=True):
                histogram._sum.inc(total)
            for (probe, bucket), count in zip(np.argwhere(counts).tolist(), counts[counts > 0].tolist(), strict=True):
                histograms[probe]._buckets[bucket].inc(count)
