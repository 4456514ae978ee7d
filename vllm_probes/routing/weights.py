"""What the workers load at start-up, for all policies together. An edit can use any of it, and nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.columns import Columns
from ..core.files import digest
from .policy import Policy
from .schema import SteerEntry
from .sources import Vectors

MAX_PROBES, MAX_STEERING = 1024, 64


class Steering(NamedTuple):
    digest: str
    entry: SteerEntry  # For its transform. Strengths come with each request.
    vectors: Vectors


class Weights:
    def __init__(self, policies: Sequence[Policy]) -> None:
        probe_sets = {id(probes): probes for policy in policies for probes in policy.probe_sets.values()}
        probes = [probe for own in probe_sets.values() for probe in own.values()]
        if (count := len({probe.direction_digest() for probe in probes})) > MAX_PROBES:
            raise ValueError(f"{policies[0].path}: {count} probes exceed the limit of {MAX_PROBES}")
        self.columns = Columns(probes)
        # The columns whose scores the runner returns for every generated token.
        self.watched = sorted({self.columns.of(probe)[0] for probe in probes if probe.span == "response"})
        self.steering: list[Steering] = []
        for policy in policies:
            if self.steering_slots(policy) is None:
                self.steering += map(Steering, policy.steering_digests, policy.file.steer, policy.vectors)
        if len(self.steering) > MAX_STEERING:
            raise ValueError(
                f"{policies[0].path}: {len(self.steering)} steer entries exceed the limit of {MAX_STEERING}"
            )
        self.digest = digest(self.columns.digest, repr(self.watched), *(each.digest for each in self.steering))

    def steering_slots(self, policy: Policy) -> list[int] | None:
        """Where the policy's entries are among `steering`, in their own order. None if they are not."""
        slots, left = [], iter(enumerate(self.steering))
        for wanted in policy.steering_digests:
            slots.append(next((slot for slot, each in left if each.digest == wanted), -1))
        return None if -1 in slots else slots

    def lacking(self, policy: Policy) -> list[str]:
        """The names of the probes and steer entries that would need a restart."""
        names = [
            name
            for probes in policy.probe_sets.values()
            for name, probe in probes.items()
            if probe not in self.columns or probe.span == "response" and self.columns.of(probe)[0] not in self.watched
        ]
        return names + [entry.name for entry in policy.file.steer if self.steering_slots(policy) is None]
