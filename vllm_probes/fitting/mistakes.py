"""Points out what is probably a mistake in a set of examples."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import get_close_matches

from .examples import Example

SHOWN = 5


def label_counts(examples: list[Example]) -> dict[str, int]:
    return dict(sorted(Counter(label for example in examples for label in example.labels).items()))


def similar_labels(labels: list[str]) -> Iterator[str]:
    for index, label in enumerate(labels):
        # Labels that differ only in their numbers, such as tier1 and tier2, are meant to.
        others = [other for other in labels[:index] if other.rstrip("0123456789") != label.rstrip("0123456789")]
        for other in get_close_matches(label, others, 1, cutoff=0.8):
            yield f"the labels '{other}' and '{label}' look alike; if one is a misspelling, correct it"


def conflicts(examples: list[Example]) -> Iterator[str]:
    by_key = defaultdict(list)
    for example in examples:
        by_key[example.key].append(example)
    found = [rows for rows in by_key.values() if len({row.labels for row in rows}) > 1]
    for first, *rest in found[:SHOWN]:
        other = next(row for row in rest if row.labels != first.labels)
        yield (
            f"conflicting duplicates: {first.place} has labels {sorted(first.labels)}, "
            f"but {other.place} has {sorted(other.labels)}"
        )
    if len(found) > SHOWN:
        yield f"{len(found) - SHOWN} more texts have conflicting duplicates"
