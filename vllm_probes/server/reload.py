"""Picks up edits of the policies while serving. Requests under way keep the version that they began with."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..core.storage import RECORD, WEIGHTS
from ..engine.frontend.front_end import FrontEnd
from ..request.served import ServedDeployment, ServedPolicy
from ..routing.deployment import Deployment, read_tenant_file, tenant_paths, under
from ..routing.edits import only_removed, weakenings, with_stops
from ..routing.policy import Policy
from ..routing.policy_file import read_policy_file, read_yaml
from ..routing.schema import PolicyFile
from ..routing.sources import Sources
from .metrics import Metrics
from .upstream import require_key

logger = logging.getLogger("vllm.probes")
POLL_SECONDS = float(os.environ.get("VLLM_PROBES_POLL_SECONDS") or 0.75)
States = dict[Path, list[tuple[str, int, int, int]]]


class NeedsRestart(ValueError):
    pass


class Reloader:
    def __init__(self, front_end: FrontEnd, metrics: Metrics, expected_digest: str | None) -> None:
        self.front_end, self.metrics, self.expected_digest = front_end, metrics, expected_digest
        self.stale: set[Path] = set()  # The files whose last edit is not in use, or not all of it.
        self.wanted: set[Path] = set()  # What those edits name, which may yet appear.
        self.written: dict[Path, PolicyFile] = {}  # Each file's last well-formed edit, in use or not.
        self.watched = self._paths()

    async def watch(self) -> None:
        """Polls, because file events miss symlink swaps and network volumes."""
        loaded: States = {}
        previous: States = {}
        while True:
            current = await asyncio.to_thread(lambda: {path: _state(path) for path in self.watched})
            # Two polls must agree: half of a file that is being written can be a valid policy.
            settled = {path: state for path, state in current.items() if previous.get(path) == state}
            if changed := {path for path, state in settled.items() if loaded.get(path) != state}:
                loaded |= settled
                await asyncio.to_thread(self.reload, changed, current.keys() - settled.keys())
            previous = current
            await asyncio.sleep(POLL_SECONDS)

    def reload(self, changed: set[Path], unsettled: set[Path]) -> None:
        running, sources = self.front_end.served, Sources()
        by_path = {policy.path: served for policy, served in running.policies.items()}

        def updated(path: Path, read: Callable[[Path], PolicyFile], is_forced: bool = False) -> ServedPolicy | None:
            before = by_path.get(path)
            is_touched = is_forced or before is None or not changed.isdisjoint(_sources(before.policy))
            is_touched |= path in self.stale and not changed.isdisjoint(self.wanted)
            return self._load(path, read, before, sources) if is_touched and path not in unsettled else before

        root = updated(running.root.policy.path, read_policy_file) or running.root
        is_forced = (root.file.mode, root.file.probes) != (running.root.file.mode, running.root.file.probes)
        paths, tenants = tenant_paths(root.policy), {}
        for path in dict.fromkeys(paths.values()):
            if served := updated(path, lambda own: read_tenant_file(own, root.policy), is_forced):
                # The root's kill switch also reaches a tenant whose own file is broken.
                is_behind = root.file.mode == "shadow" != served.file.mode
                tenants[path] = (
                    self._prepare(replace(served.policy, file=under(root.file, served.file))) if is_behind else served
                )
        deployment = Deployment(
            root.policy, {name: tenants[path].policy for name, path in paths.items() if path in tenants}
        )
        self.stale &= {root.policy.path, *paths.values()}
        try:
            deployment.require_digest(self.expected_digest)
        except ValueError as error:
            self._refuse(root.policy.path, error)
        else:
            self._switch(ServedDeployment(deployment, {each.policy: each for each in [root, *tenants.values()]}))
        self.watched = self._paths()
        self.metrics.serving(self.front_end.served.deployment.digest, bool(self.stale))

    def _load(
        self, path: Path, read: Callable[[Path], PolicyFile], before: ServedPolicy | None, sources: Sources
    ) -> ServedPolicy | None:
        """As much of the edit as can be applied. Whatever is wrong with it, serving and watching go on."""
        file, previous = None, self.written.get(path)
        try:
            file = self.written[path] = read(path)
            self.wanted |= {
                path.parent / place
                for place in [file.probes, *file.adapters.values(), *(entry.vectors for entry in file.steer)]
            }
            served = self._prepare(Policy.of(path, file, sources))
        except Exception as error:
            self._refuse(path, error)
        else:
            self.stale.discard(path)
            return served
        return before and self._salvage(before, file, previous)

    def _salvage(self, before: ServedPolicy, file: PolicyFile | None, previous: PolicyFile | None) -> ServedPolicy:
        """Of a refused edit. `file` is None if it is not well-formed, and `previous` is the last edit that was."""
        old = before.policy
        with suppress(Exception):  # The edited entries, over the probes and vectors that are running.
            if file and (file.probes, file.adapters) == (old.file.probes, old.file.adapters):
                vectors = {entry.vectors: own for entry, own in zip(old.file.steer, old.vectors, strict=True)}
                return self._prepare(replace(old, file=file, vectors=[vectors[entry.vectors] for entry in file.steer]))
        removed = only_removed(previous or old.file, file) if file else set()
        with suppress(Exception):  # Only what stops enforcement. The bare YAML may say so even if the schema fails.
            return self._prepare(replace(old, file=with_stops(old.file, read_yaml(old.path), removed)))
        return before

    def _prepare(self, policy: Policy) -> ServedPolicy:
        if lacking := self.front_end.weights.lacking(policy):
            raise NeedsRestart(f"the weights, layers or vectors of '{lacking[0]}' are new; that needs a restart")
        served = self.front_end.prepare(policy)
        for handoff in served.handoffs:
            require_key(handoff)
        return served

    def _refuse(self, path: Path, error: Exception) -> None:
        logger.error("vllm-probes: keeping what is running of %s: %s", path, error)
        self.metrics.reload_failures.labels("needs_restart" if isinstance(error, NeedsRestart) else "invalid").inc()
        self.stale.add(path)

    def _switch(self, served: ServedDeployment) -> None:
        running, self.front_end.served = self.front_end.served, served
        if served.deployment.digest == running.deployment.digest:
            return
        logger.info("vllm-probes: now serving policy %s", served.deployment.digest)
        for name, old in [(None, running.root), *running.tenants.items()]:
            new = served.tenants.get(name or "", served.root)  # A tenant that is gone gets the root's policy.
            for weakening in weakenings(old.policy, new.policy) if new is not old else ():
                logger.warning("vllm-probes: %s%s", f"for the tenant '{name}', " if name else "", weakening)

    def _paths(self) -> set[Path]:
        deployment = self.front_end.served.deployment
        self.wanted = self.wanted if self.stale else set()
        return {
            *tenant_paths(deployment.root).values(),
            *self.wanted,
            *(path for policy in deployment.policies for path in _sources(policy)),
        }


def _sources(policy: Policy) -> list[Path]:
    return [policy.path, *policy.folders.values(), *policy.vector_files]


def _state(source: Path) -> list[tuple[str, int, int, int]]:
    """Its absence is a change too, and loading will name it. Plain strings, since a folder may hold 1,024 probes."""
    try:
        paths = [f"{source}/{name}/{file}" for name in os.listdir(source) for file in (RECORD, WEIGHTS)]  # noqa: PTH208
    except OSError:
        paths = [str(source)]
    states = []
    for path in sorted(paths):
        with suppress(OSError):
            each = os.stat(path)  # noqa: PTH116
            states.append((path, each.st_ino, each.st_mtime_ns, each.st_size))
    return states
