"""What the scheduler knows of requests that are not routed yet, and their verdicts."""

from collections import defaultdict

import msgspec
import numpy as np
from cachetools import LRUCache

from ...core.readout import token_regions
from ...request.tasks import Capture, Decide, Order, Plan, Pool, Route, StepScores, Task
from ...routing.decider import Verdict

KEPT_VERSIONS = 4  # Of each policy. A request keeps the version that it began with while it is rendered.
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
            # The runner reports a prompt by its regions, so one without any gets one that no probe reads.
            regions = [region for view in task.views for group in view for region in group]
            return cls(task, plan, Order(regions or token_regions(0, 1)))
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


def judge(jobs: dict[str, Job], scores: StepScores) -> None:
    """Gives each prompt that ended in this step its verdict or its rows, all those of one plan at once."""
    assert scores.rows is not None
    batches: dict[int, tuple[Plan, list[Job], list[Decide], list[int]]] = {}
    end = 0
    for request_id, count in zip(scores.finished, scores.counts, strict=True):
        start, end = end, end + count
        if (job := jobs.get(request_id)) is None:
            continue
        if job.plan is None or not isinstance(job.task, Decide):
            job.rows = scores.rows[start:end].tobytes()
            continue
        _, own, tasks, rows = batches.get(id(job.plan)) or batches.setdefault(id(job.plan), (job.plan, [], [], []))
        own.append(job)
        tasks.append(job.task)
        rows += range(start, end) if any(map(any, job.task.views)) else ()
    for plan, own, tasks, rows in batches.values():
        pooled = scores.rows if len(rows) == len(scores.rows) else scores.rows[np.array(rows, int)]
        for job, verdict in zip(own, plan.decider.decide([task.views for task in tasks], pooled), strict=True):
            job.verdict = verdict
