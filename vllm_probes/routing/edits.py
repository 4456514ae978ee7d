"""Compares two versions of a policy: what the new one no longer enforces."""

from collections.abc import Iterator, Mapping

from .policy import Policy
from .predicates import Joined, Not, Predicate, Test
from .schema import Entry, MonitorEntry, PolicyFile, RouteEntry, SteerEntry

_NOUNS = {"routes": "route", "steer": "steer entry", "monitors": "monitor"}


def acting(file: PolicyFile) -> dict[tuple[str, str], Entry]:
    """The entries that change answers, by section and name."""
    return {key: entry for key, entry in file.named_entries.items() if file.enforces(entry) and entry.acts}


def weakenings(old: Policy, new: Policy) -> Iterator[str]:
    """Errs towards naming a change: whether a new condition is weaker is the operator's to judge."""
    if old.file.refuses_media and not new.file.refuses_media:
        yield "media are no longer refused"
    moves, entries = _threshold_moves(old, new), new.file.named_entries
    ranks = [
        {route.name: rank for rank, route in enumerate(file.routes) if file.enforces(route)}
        for file in (old.file, new.file)
    ]
    for (section, name), before in acting(old.file).items():
        after = entries.get((section, name))
        if after is None:
            changes = ["is gone"]
        elif not new.file.enforces(after):
            changes = ["is now a shadow"]
        else:
            changes = [*_changes(before, after), *_raised_thresholds(after.predicate, moves)]
            if section == "routes":
                above = [
                    other
                    for other, rank in ranks[1].items()
                    if rank < ranks[1][name] and ranks[0].get(other, ranks[0][name]) >= ranks[0][name]
                ]
                changes += [f"now comes after '{above[0]}'"] if above else []
        if changes:
            yield f"the {_NOUNS[section]} '{name}' {' and '.join(changes)}"


def _changes(before: Entry, after: Entry) -> Iterator[str]:
    if before.when != after.when:
        yield f"matches `{after.when}` instead of `{before.when}`"
    if isinstance(before, RouteEntry) and isinstance(after, RouteEntry):
        if before.action.kind != after.action.kind:
            yield f"has the action {after.action.kind} instead of {before.action.kind}"
        elif before.action.trail and not after.action.trail:
            yield "has lost its suffix"
        if before.sticky and not after.sticky:
            yield "is no longer sticky"
    if (
        isinstance(before, SteerEntry)
        and isinstance(after, SteerEntry)
        and after.strength * before.strength < before.strength**2
    ):
        yield f"has the strength {after.strength:g} instead of {before.strength:g}"
    if isinstance(before, MonitorEntry) and isinstance(after, MonitorEntry):
        if not after.stop:
            yield "no longer stops an answer"
        elif after.holdback < before.holdback:
            yield f"holds back {after.holdback} tokens instead of {before.holdback}"


def _threshold_moves(old: Policy, new: Policy) -> dict[str, float]:
    """How much each probe's scores have risen."""
    moves = {}
    for owner in old.probe_sets.keys() & new.probe_sets.keys():
        for name in old.probe_sets[owner].keys() & new.probe_sets[owner].keys():
            before, after = (each.probe_sets[owner][name].bias + each.file.offset.get(name, 0) for each in (old, new))
            if before != after:
                moves[name] = after - before
    return moves


def _raised_thresholds(condition: Predicate, moves: Mapping[str, float], sign: float = 1) -> Iterator[str]:
    if isinstance(condition, Not):
        yield from _raised_thresholds(condition.operand, moves, -sign)
    elif isinstance(condition, Joined):
        for operand in condition.operands:
            yield from _raised_thresholds(operand, moves, sign)
    elif isinstance(condition, Test) and sign * condition.bound[0] * moves.get(condition.name, 0) < 0:
        yield f"matches less, since the scores of '{condition.name}' move by {moves[condition.name]:+.3g}"


def only_removed(before: PolicyFile, after: PolicyFile) -> set[tuple[str, str]]:
    """The entries that an edit removes, by section and name, if it adds none. A new one may be their replacement."""
    old, new = set(before.named_entries), set(after.named_entries)
    return old - new if new <= old else set()


def with_stops(running: PolicyFile, written: object, removed: set[tuple[str, str]]) -> PolicyFile:
    """The running file, with only those changes of an edit that stop enforcement. `written` is the edit's YAML."""
    if not isinstance(written, dict):
        return running
    changes: dict[str, object] = {"mode": "shadow"} if written.get("mode") == "shadow" else {}
    for section, entries in running.sections.items():
        own = written.get(section)
        stopped = removed | {
            (section, str(entry.get("name")))
            for entry in (own if isinstance(own, list) else [])
            if isinstance(entry, dict) and entry.get("mode") == "shadow"
        }
        changes[section] = [
            entry.model_dump(exclude_none=True) | ({"mode": "shadow"} if (section, entry.name) in stopped else {})
            for entry in entries
        ]
    return running.edited(**changes)
