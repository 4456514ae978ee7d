"""Picks up edits of the policies while serving. Requests under way keep the version that they began with."""

import asyncio
import logging
import os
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
        self.is_off_pin = False  # The files on disk are not the version that --expect-policy names.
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

        def updated(path: Path, root: Policy | None, is_forced: bool = False) -> ServedPolicy | None:
            before = by_path.get(path)
            is_touched = is_forced or before is None or not changed.isdisjoint(_sources(before.policy))
            is_touched |= self.is_off_pin or path in self.stale and not changed.isdisjoint(self.wanted)
            return self._load(path, root, before, sources) if is_touched and path not in unsettled else before

        root = updated(running.root.policy.path, None) or running.root
        paths, old_paths = tenant_paths(root.policy), set(tenant_paths(running.root.policy).values())
        has_new_probes = root.file.probes != running.root.file.probes
        loaded = {
            path: updated(path, root.policy, has_new_probes or path not in old_paths)
            for path in dict.fromkeys(paths.values())
        }
        # A tenant whose new file cannot be loaded keeps the policy that it had. It never gets the root's.
        tenants = {name: own for name, path in paths.items() if (own := loaded[path] or running.tenants.get(name))}
        served = self._joined(root, tenants)
        self.stale &= {root.policy.path, *paths.values()}
        self._switch(self._within_pin(served, running))
        self.watched = self._paths()
        self.metrics.serving(self.front_end.served.deployment.digest, bool(self.stale) or self.is_off_pin)

    def _joined(self, root: ServedPolicy, tenants: dict[str, ServedPolicy]) -> ServedDeployment:
        """What tenants inherit, such as the root's kill switch, reaches even one whose own file is broken."""
        inheriting = {tenant: tenant for tenant in tenants.values()}
        for tenant in inheriting:
            if (policy := under(root.file, tenant.policy)) is not tenant.policy:
                try:
                    inheriting[tenant] = self._prepare(policy)
                except ValueError as error:  # Such as a hand-off that is now enforced, and lacks its key.
                    self._report(policy.path, error)
                    self.stale.add(policy.path)
        deployment = Deployment(root.policy, {name: inheriting[tenant].policy for name, tenant in tenants.items()})
        return ServedDeployment(deployment, {each.policy: each for each in [root, *inheriting.values()]})

    def _within_pin(self, edited: ServedDeployment, running: ServedDeployment) -> ServedDeployment:
        """Of a version that --expect-policy refuses, only `mode: shadow` applies."""
        try:
            edited.deployment.require_digest(self.expected_digest)
        except ValueError as error:
            self._report(edited.root.policy.path, error)
            self.is_off_pin = True
            if edited.root.file.mode != "shadow":
                return running
            return self._joined(self._prepare(running.root.policy.in_mode("shadow")), running.tenants)
        self.is_off_pin = False
        return edited

    def _load(
        self, path: Path, root: Policy | None, before: ServedPolicy | None, sources: Sources
    ) -> ServedPolicy | None:
        """As much of the edit as can be applied. Whatever is wrong with it, serving and watching go on.

        `root` is None for the root's own file.
        """
        file, previous = None, self.written.get(path)
        try:
            file = self.written[path] = read_tenant_file(path, root) if root else read_policy_file(path)
            self.wanted |= {
                path.parent / place
                for place in [file.probes, *file.adapters.values(), *(entry.vectors for entry in file.steer)]
            }
            served = self._prepare(Policy.of(path, file, sources), root)
        except Exception as error:
            self._report(path, error)
            self.stale.add(path)
        else:
            self.stale.discard(path)
            return served
        return before and (self._salvage(before.policy, root, file, previous) or before)

    def _salvage(
        self, before: Policy, root: Policy | None, file: PolicyFile | None, previous: PolicyFile | None
    ) -> ServedPolicy | None:
        """Of a refused edit. `file` is None if it is not well-formed, and `previous` is the last edit that was."""
        old = replace(before, file=before.own_file, written=None)
        with suppress(Exception):  # The edited entries, over the probes and vectors that are running.
            if file and (file.probes, file.adapters) == (old.file.probes, old.file.adapters):
                by_name = {entry.vectors: own for entry, own in zip(old.file.steer, old.vectors, strict=True)}
                vectors = [by_name[entry.vectors] for entry in file.steer]
                return self._prepare(replace(old, file=file, vectors=vectors), root)
        removed = only_removed(previous or old.file, file) if file else set()
        with suppress(Exception):  # Only what stops enforcement. The bare YAML may say so even if the schema fails.
            return self._prepare(replace(old, file=with_stops(old.file, read_yaml(old.path), removed)), root)
        return None

    def _prepare(self, policy: Policy, root: Policy | None = None) -> ServedPolicy:
        policy = under(root.file, policy) if root else policy
        if lacking := self.front_end.weights.lacking(policy):
            raise NeedsRestart(f"the weights, layers or vectors of '{lacking[0]}' are new; that needs a restart")
        served = self.front_end.prepare(policy)
        for handoff in served.handoffs:
            require_key(handoff)
        return served

    def _report(self, path: Path, error: Exception) -> None:
        logger.error("vllm-probes: keeping what is running of %s: %s", path, error)
        self.metrics.reload_failures.labels("needs_restart" if isinstance(error, NeedsRestart) else "invalid").inc()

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
