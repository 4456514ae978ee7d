"""Picks the logged prompts most worth labelling: those that best stand for the traffic which the probes doubt.

Margin alone picks many near copies, and misses the mistakes that a probe is sure of.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import linear_kernel

from ..core.files import digest
from ..core.messages import Message, Tool, is_scored, is_tool, text_of
from ..fitting.cells import is_audit_line
from ..fitting.examples import Example, logged_scores

SHORTLIST = 3000  # Prompts that are compared in pairs. It bounds time and memory, whatever the size of the log.
PICKS_A_SHORTLIST = 1000
MAX_COMPARED_LABELLED = 1000
COMPARED_CHARACTERS = 200  # From each end of a prompt: a question may come before pasted text or after it.
MAX_DOUBTFUL_SCORE = 1.0
NEAR_THRESHOLD = 2.0  # Only for the wording of `why`.


@dataclass(frozen=True, slots=True)
class Candidate:
    messages: list[Message]
    shown: int  # The index of the message to label.
    tools: list[Tool] | None
    scores: dict[str, float]
    request_id: str
    times_seen: int

    @property
    def text(self) -> str:
        return text_of(self.messages[self.shown])


class Pick(NamedTuple):
    candidate: Candidate
    guess: list[str]
    why: str


@dataclass(frozen=True)
class Traffic:
    candidates: list[Candidate]  # Distinct in text, scored, and not labelled yet.
    labelled: list[str]  # The texts that are.
    tenants: set[str]
    response_probes: set[str]  # They read answers, which the log lacks.
    tool_probes: set[str]  # They read tool results, and a row shows the user's text.

    @classmethod
    def of(cls, lines: Iterable[Example], labelled: Iterable[Example] = (), tenant: str | None = None) -> "Traffic":
        """Of lines with the same text the last is kept, since the newest probes scored it."""
        known = [text_of(row.messages[shown]) for row in labelled if (shown := _shown(row.messages)) is not None]
        found: dict[str, Candidate] = {}
        tenants: set[str] = set()
        response_probes: set[str] = set()
        tool_probes = _ToolProbes()
        for line in lines:
            if not is_audit_line(line.fields):
                raise ValueError(f"{line.place} is not from an audit log; serve with --audit-log and --audit-prompts")
            tenants.add(own_tenant := str(line.fields.get("tenant") or ""))
            shown, scores = _shown(line.messages), logged_scores(line)
            if tenant not in (None, own_tenant):
                continue
            tool_probes.add(line, scores)
            if shown is None or not scores:
                continue
            response_probes.update(_response_probes(line))
            key = _key(text_of(line.messages[shown]))
            times_seen = found[key].times_seen + 1 if key in found else 1
            found[key] = Candidate(line.messages, shown, line.tools, scores, str(line.fields["request_id"]), times_seen)
        if tenant is not None and tenant not in tenants:
            raise ValueError(f"the log has no tenant {tenant!r}; it has {sorted(tenants - {''})[:20] or 'none'}")
        if not found:
            raise ValueError("no line of the log has both scores and a user's text")
        for text in known:
            found.pop(_key(text), None)
        if not found:
            raise ValueError("every prompt in the log is labelled already")
        return cls(list(found.values()), known, tenants, response_probes, tool_probes.names)


class _ToolProbes:
    """An older log does not list them. There they are the probes that have no score unless a tool's result is sent."""

    def __init__(self) -> None:
        self.listed: set[str] = set()
        self.scored: defaultdict[tuple[str, bool], set[str]] = defaultdict(set)  # By policy, and with a result or not.

    def add(self, line: Example, scores: dict[str, float]) -> None:
        if isinstance(names := line.fields.get("tool_probes"), list):
            self.listed.update(map(str, names))
        elif not (line.fields.get("error") or line.fields.get("aborted")):
            self.scored[str(line.fields["policy"]), any(map(is_tool, line.messages))].update(scores)

    @property
    def names(self) -> set[str]:
        compared = [policy for policy, has_result in self.scored if not has_result]
        with_results = {name for policy in compared for name in self.scored.get((policy, True), ())}
        without = {name for policy in compared for name in self.scored[policy, False]}
        return self.listed | (with_results - without)


def _shown(messages: Sequence[Message]) -> int | None:
    """The last user message that has text."""
    for index in reversed(range(len(messages))):
        if is_scored(message := messages[index]) and not is_tool(message) and text_of(message).strip():
            return index
    return None


def _response_probes(line: Example) -> Iterator[str]:
    """A log from 0.1.0 does not list them. There, a probe named like a monitor that fired is taken for one."""
    for key in ("response_probes",) if "response_probes" in line.fields else ("monitors", "shadow_monitors"):
        if isinstance(names := line.fields.get(key), list):
            yield from map(str, names)


def _key(text: str) -> str:
    return digest(" ".join(text.casefold().split()), length=24)


def most_worth_labelling(traffic: Traffic, count: int, only: Sequence[str] = ()) -> list[Pick]:
    """The most useful first, so that a user may stop early. The same log gives the same picks."""
    names = {name for candidate in traffic.candidates for name in candidate.scores}
    if unknown := sorted(set(only) - names):
        raise ValueError(f"the log has no scores for {unknown[0]!r}; it has {', '.join(sorted(names)[:20])}")
    if tool_probes := sorted(traffic.tool_probes.intersection(only)):
        raise ValueError(f"{tool_probes[0]!r} reads tool results, and `review` shows only what users wrote")
    # `fit` reads a missing label as a negative, so the guess covers more probes than the picks are for.
    guessed = (names - traffic.response_probes - traffic.tool_probes) | set(only)
    if not (probes := set(only) or guessed):
        raise ValueError("the log's probes read only answers or tool results, and `review` shows what users wrote")
    candidates = [candidate for candidate in traffic.candidates if not probes.isdisjoint(candidate.scores)]
    ranks, rng = _doubt_ranks(candidates, probes), np.random.default_rng(0)
    waiting = np.argsort(ranks, kind="stable")
    picked: list[Candidate] = []
    while len(waiting) and len(picked) < count:
        shortlist = _shortlist(waiting, rng)
        covered = [*traffic.labelled, *(candidate.text for candidate in picked)][-MAX_COMPARED_LABELLED:]
        likeness = _likeness([candidates[index].text for index in shortlist], covered)
        weights = (rankdata(-ranks[shortlist]) / len(shortlist)) ** 2
        chosen = shortlist[_cover(likeness, weights, min(count - len(picked), PICKS_A_SHORTLIST))]
        picked += [candidates[index] for index in chosen]
        waiting = waiting[~np.isin(waiting, chosen)]
    return [
        Pick(each, sorted(name for name in guessed if each.scores.get(name, -1) >= 0), _why(each, probes))
        for each in picked
    ]


def _doubt_ranks(candidates: Sequence[Candidate], probes: Iterable[str]) -> np.ndarray:
    """Each prompt's best place among the probes' most doubtful. Ranks give each probe a share, whatever its scale."""
    best = np.full(len(candidates), np.inf)
    for name in probes:
        scores = np.array([each.scores.get(name, -np.inf) for each in candidates])
        # Scores are log-odds for classes of equal size. Where positives are scarce, doubt peaks on their side.
        scarcity = math.log(((scores < 0).sum() + 1) / ((scores >= 0).sum() + 1))
        distances = np.abs(scores - np.clip(scarcity, 0, MAX_DOUBTFUL_SCORE))
        best = np.minimum(best, np.where(np.isfinite(distances), rankdata(distances), np.inf))
    return best


def _shortlist(by_doubt: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Half is the most doubtful, which holds the rare labels. Half is a sample of the rest."""
    if len(by_doubt) <= SHORTLIST:
        return by_doubt
    doubtful, rest = np.split(by_doubt, [SHORTLIST // 2])
    return np.concatenate([doubtful, rng.choice(rest, SHORTLIST // 2, replace=False)])


def _likeness(texts: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """[texts and then others, texts], from 0 to 1. Runs of characters need no language's rules for words."""
    ends = [
        text if len(text) <= 2 * COMPARED_CHARACTERS else f"{text[:COMPARED_CHARACTERS]} {text[-COMPARED_CHARACTERS:]}"
        for text in map(str.strip, [*texts, *others])
    ]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, dtype=np.float32)
    vectors = vectorizer.fit_transform(ends)
    return linear_kernel(vectors, vectors[: len(texts)]) ** 2  # So that many faint likenesses count for little.


def _cover(likeness: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Greedy facility location: each pick adds most to the weighted sum of every text's likeness to its nearest."""
    nearest = likeness[len(weights) :].max(0, initial=0)
    # A text's gain only falls as others are picked, so an old gain is a bound, and few need working out again.
    bounds = [(-math.inf, index) for index in range(len(weights))]
    chosen: list[int] = []
    while bounds and len(chosen) < count:
        _, index = heapq.heappop(bounds)
        gain = float(np.maximum(likeness[index] - nearest, 0) @ weights)
        if bounds and gain < -bounds[0][0]:
            heapq.heappush(bounds, (-gain, index))
        else:
            chosen.append(index)
            nearest = np.maximum(nearest, likeness[index])
    return chosen


def _why(candidate: Candidate, probes: set[str]) -> str:
    margin, name = min((abs(score), name) for name, score in candidate.scores.items() if name in probes)
    reason = "near a threshold" if margin < NEAR_THRESHOLD else "for variety"
    notes = [f"{reason}: {name} {candidate.scores[name]:+.1f}"]
    if candidate.times_seen > 1:
        notes.append(f"seen {candidate.times_seen} times")
    if sum(map(is_scored, candidate.messages)) > 1:
        notes.append("more of the conversation is in review_context")
    return ", ".join(notes)
