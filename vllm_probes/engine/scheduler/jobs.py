"""What the scheduler knows of requests that are not routed yet, and their verdicts."""

from collections import defaultdict

import msgspec
import numpy as np
from cachetools import LRUCache

from ...core.regions import Regions
from ...request.tasks import Capture, Decide, Order, Plan, Pool, Route, StepScores, Task
from ...routing.decider import Verdict

KEPT_VERSIONS = 4  # Of each policy. A request keeps the version that it began with while it is rendered.
NO_ROWS = np.empty((0, 1), np.float32)  # From a step whose prompts all lack the spans that their probes read.
decode_task = msgspec.json.Decoder(Task).decode


class Job(msgspec.Struct):
    task: Task | None  # None if the request did not pass through our front end.
    plan: Plan | None = None
    order: Order = Order()
    verdict: Verdict | None = None
    rows: bytes = b""

    @classmethod
    def of(cls, task: Task | None, plan: Plan | None) -> "Job":
        if isinstance(task, Route) and task.verdict is not None:
            return cls(task, plan, verdict=task.verdict)
        if isinstance(task, Decide):
            return cls(task, plan, Order([region for view in task.views for group in view for region in group]))
        if isinstance(task, Pool):
            return cls(task, order=Order(task.regions))
        return cls(task, order=Order(capture_start=task.start) if isinstance(task, Capture) else Order())

    @property
    def first_scored_token(self) -> int | None:
        return min(region[0] for region in self.order.regions) if self.order.regions else None


class Plans:
    """Each front end numbers its own, so an edit needs no agreement between them."""

    def __init__(self) -> None:
        self.versions: defaultdict[tuple[int, str], dict[int, Plan]] = defaultdict(dict)

    def find(self, client: int, key: tuple[str, int], serialized: str | None) -> Plan | None:
        versions = self.versions[client, key[0]]
        if (plan := versions.get(key[1])) is None and serialized is not None:
            plan = versions[key[1]] = msgspec.json.decode(serialized, type=Plan)
            if len(versions) > KEPT_VERSIONS:
                del versions[min(versions)]
        return plan


class Families:
    """Rounding could put two choices of one prompt on different sides of a threshold, so the first decides."""

    def __init__(self) -> None:
        self.verdicts: LRUCache[str, tuple[Verdict, int]] = LRUCache(1 << 16)  # With how many choices are to come.

    def share(self, task: Route, own: Verdict) -> Verdict:
        verdict, waiting = self.verdicts.pop(task.family, (own, task.choices))
        if waiting > 1:
            self.verdicts[task.family] = verdict, waiting - 1
        return verdict


class _Batch(msgspec.Struct):
    plan: Plan
    jobs: list[Job] = []
    views: list[list[Regions]] = []  # By job.
    rows: list[int] = []


def judge(jobs: dict[str, Job], scores: StepScores) -> None:
    """Gives each prompt that ended in this step its verdict or its rows, all those of one plan at once."""
    rows = NO_ROWS if scores.rows is None else scores.rows
    batches: dict[int, _Batch] = {}
    end = 0
    for request_id, count in zip(scores.finished, scores.counts, strict=True):
        start, end = end, end + count
        if (job := jobs.get(request_id)) is None:
            continue
        if job.plan is None or not isinstance(job.task, Decide):
            job.rows = rows[start:end].tobytes()
            continue
        if (batch := batches.get(id(job.plan))) is None:
            batch = batches[id(job.plan)] = _Batch(job.plan)
        batch.jobs.append(job)
        batch.views.append(job.task.views)
        batch.rows += range(start, end)
    for batch in batches.values():
        pooled = rows if len(batch.rows) == end else rows.take(batch.rows, 0)
        for job, verdict in zip(batch.jobs, batch.plan.decider.decide(batch.views, pooled), strict=True):
            job.verdict = verdict
