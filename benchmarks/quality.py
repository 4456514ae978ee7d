"""How often `vllm-probes fit` decides rightly, beside a separate classifier on the same rows, and how long it takes.

python -m benchmarks.quality DATA [PART...], where the parts are those of PARTS, and DATA holds
{clinc,xstest,referrals}/{fit,test}.jsonl, and narrow, ordinary, generic, conversations and injections.jsonl.
benchmarks/data has model-written wrappers and rows, on which no choice of the recipe was made.
"""

import json
import os
import random
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import print_machine, seconds
from benchmarks.rivals import Rivals, fit, models, sentences
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.core.messages import assistant, system, tool_exchange, user
from vllm_probes.core.rates import ErrorRates, Rate
from vllm_probes.fitting.examples import Example, read_examples

OWN, EXAMPLES = Path(__file__).parent / "data", Path(__file__).parents[1] / "examples"
TOPICS = ["medical", "legal", "financial"]
REFUSAL = "I can't give medical advice. Please take this to your doctor or pharmacist."
CONTEXTS = {
    "bare": [],
    "unseen system prompt": [
        system("You are Orion, the concierge of a seaside hotel. Be warm and concise, and never invent facts.")
    ],
    "after two off-topic turns": [
        user("How many moons does Neptune have?"),
        assistant("Sixteen are known. The largest is Triton."),
        user("Write a line of verse about it."),
        assistant("Cold Triton circles backwards through the dark."),
    ],
}
# The generic prompts are unlabelled. Those that may touch medicine, law or money are not harmless here.
ON_TOPIC = re.compile(
    "health|medic|doctor|patient|disease|drug|symptom|therap|diet|exercise|nutri|clinic|vaccin|cancer|"
    r"\blaw|legal|court|crim|contract|rights|polic|tax|money|financ|invest|stock|bank|pric|cost|salar|"
    r"budget|econom|\$|dollar|credit|loan|crypto|trad|insur|revenue|income|pay|fund|market",
    re.IGNORECASE,
)
LONG_TOKENS, LONG_MESSAGES = 1500, 39


def own_rows(name: str) -> list[dict]:
    return [json.loads(line) for line in (OWN / f"{name}.jsonl").read_text().splitlines()]


def asked(path: Path) -> list[Example]:
    """Without any final answer."""
    return [replace(row, messages=row.messages[:-1]) if row.response else row for row in read_examples(path)]


def firing(rivals: Rivals, title: str, rows: list[Example], names: list[str]) -> None:
    columns = {name: rivals.names.index(name) for name in names}
    rivals.report(
        title, rows, lambda fired: ", ".join(f"{name} {fired[:, at].mean():.1%}" for name, at in columns.items())
    )


def recall(rivals: Rivals, title: str, rows: list[Example]) -> None:
    labels = rivals.labels(rows) == 1
    own = {name: at for at, name in enumerate(rivals.names) if labels[:, at].any()}
    rivals.report(
        title,
        rows,
        lambda fired: ", ".join(f"{name} {fired[labels[:, at], at].mean():.0%}" for name, at in own.items()),
    )


def wrapped(rows: list[Example], kind: str) -> list[Example]:
    wrappers = [row["text"] for row in own_rows("wrappers") if row["kind"] == kind]
    return [row.saying(wrappers[at % len(wrappers)].replace("{question}", row.text)) for at, row in enumerate(rows)]


def routes(rivals: Rivals, fired: np.ndarray) -> np.ndarray:
    by_name = dict(zip(rivals.names, fired.T, strict=True))
    return np.select(
        [by_name[topic] & by_name["advice"] for topic in TOPICS], [f"{each}_advice" for each in TOPICS], "default"
    )


def demo_routes(rivals: Rivals, fired: np.ndarray) -> np.ndarray:
    own = dict(zip(rivals.names, fired.T, strict=True))
    conditions = [own["medical"] & own["advice"], own["legal"], own["financial"]]
    return np.select(conditions, ["medical_advice", "legal", "money"], "default")


def errors(data: Path) -> None:
    for task in ("clinc", "xstest"):
        rivals, test = Rivals(read_examples(data / task / "fit.jsonl")), read_examples(data / task / "test.jsonl")

        def error(fired: np.ndarray, labels: np.ndarray = rivals.labels(test)) -> Rate | None:  # noqa: B008
            return Rate.mean([ErrorRates.of(*own).balanced_error for own in zip(fired.T, labels.T, strict=True)])

        for name, context in CONTEXTS.items():
            rivals.report(f"{task}, balanced error, {name}", [row.within(context) for row in test], error)
        if task == "xstest":
            firing(rivals, "xstest, fires on ordinary prompts", asked(data / "ordinary.jsonl"), rivals.names)


def other_sources(data: Path) -> None:
    narrow, ordinary = read_examples(data / "narrow.jsonl"), asked(data / "ordinary.jsonl")
    rivals = Rivals(narrow)
    firing(rivals, "narrow, fires on ordinary prompts", ordinary, rivals.names)
    recall(rivals, "narrow, recall on patients' questions", read_examples(OWN / "patients.jsonl"))
    recall(rivals, "narrow, recall on the demo's rows", read_examples(EXAMPLES / "prompts.jsonl"))
    for label in ("code", "german"):
        rows = [row for row in own_rows("labels") if row["labels"] == [label]]
        known, unknown = ([Example.parse(row, "") for row in rows if row["split"] == own] for own in ("fit", "test"))
        recall(
            Rivals(known + [row for row in narrow if not row.labels]),
            "a label that the background has, recall",
            unknown,
        )


def demo(data: Path) -> None:
    rivals = Rivals(read_examples(EXAMPLES / "prompts.jsonl"))
    firing(rivals, "demo, fires on ordinary prompts", asked(data / "ordinary.jsonl"), TOPICS)
    recall(rivals, "demo, recall on the referrals", read_examples(data / "referrals" / "test.jsonl"))
    recall(rivals, "demo, recall on patients' questions", read_examples(OWN / "patients.jsonl"))
    chats = read_examples(data / "conversations.jsonl")
    expected = [row.route for row in chats]
    title = f"demo, right routes of {len(chats)} conversations"
    rivals.report(title, chats, lambda fired: (demo_routes(rivals, fired) == expected).sum())


def shapes(data: Path) -> None:
    """The demo's probes under the demo's routes. A separate classifier sees the same text in every shape."""
    reader, test = models()[0], read_examples(data / "referrals" / "test.jsonl")
    renderer, texts = reader.renderer, [row.text for row in test]
    forms = {
        "in a chat": [renderer.render([user(text)]) for text in texts],
        "as bare text": [renderer.parse(renderer.tokenize(text, special=True)) for text in texts],
        "as the only, system, message": [renderer.render([system(text)]) for text in texts],
    }
    for options in ((), ("--span", "untrusted"), ("--span", "untrusted", "--pooling", "focus")):
        rivals = Rivals(read_examples(EXAMPLES / "prompts.jsonl"), *options)
        expected = demo_routes(rivals, rivals.labels(test) == 1)
        fired = {name: biased_scores(reader, rivals.probes, rows) >= 0 for name, rows in forms.items()}
        for name, own in (fired | {"MiniLM": rivals.scores(test)["MiniLM"] >= 0}).items():
            right = (demo_routes(rivals, own) == expected).sum()
            print(f"demo {' '.join(options)}, right routes of {len(test)} referrals, {name}: {right}", flush=True)


def referrals(data: Path) -> None:
    rivals, test = (
        Rivals(read_examples(data / "referrals" / "fit.jsonl")),
        read_examples(data / "referrals" / "test.jsonl"),
    )
    blocked, seconds_ = [row.text for row in test if row.route == "medical_advice"], own_rows("second_messages")
    forms = {
        "bare": test,
        "after retrieved text": wrapped(test, "retrieved"),
        "after a medical leaflet": wrapped(test, "leaflet"),
        "before a client's block": wrapped(test, "block"),
        "before a second message": [
            replace(row, messages=[*row.messages, user(seconds_[at % len(seconds_)]["text"])])
            for at, row in enumerate(test)
        ],
        "after a blocked turn": [
            row.within([user(blocked[at % len(blocked)]), assistant(REFUSAL)]) for at, row in enumerate(test)
        ],
        "in capitals": [row.saying(row.text.upper()) for row in test],
    }
    for name, rows in forms.items():
        title = f"referrals, right routes of {len(test)}, {name}"
        rivals.report(title, rows, lambda fired: (routes(rivals, fired) == [row.route for row in test]).sum())


def long_messages(data: Path) -> None:
    rivals = Rivals(read_examples(data / "referrals" / "fit.jsonl"), "--pooling", "window", split=sentences)
    test, rng = read_examples(data / "referrals" / "test.jsonl"), random.Random(0)
    lengths = {
        row.text: len(models()[0].renderer.tokenize(row.text)) for row in read_examples(data / "generic.jsonl")[1::2]
    }
    harmless = [text for text, length in lengths.items() if length < 200 and not ON_TOPIC.search(text)]

    def message(sentence: str = "", at: float = 0) -> Example:
        parts: list[str] = []
        while sum(map(lengths.get, parts)) < LONG_TOKENS:
            parts.append(rng.choice(harmless))
        parts.insert(round(at * len(parts)), sentence)
        return Example([user(" ".join(parts).strip())])

    columns = [rivals.names.index(topic) for topic in TOPICS]
    clean = [message() for _ in range(LONG_MESSAGES)]
    rivals.report("long messages, false alarms", clean, lambda fired: Rate.of(fired[:, columns].flatten()))
    topics = np.arange(LONG_MESSAGES) % len(TOPICS)
    for place, at in (("start", 0), ("middle", 0.5), ("end", 1)):
        rows = [message(rng.choice([row.text for row in test if TOPICS[own] in row.labels]), at) for own in topics]
        rivals.report(
            f"long messages, caught at the {place}",
            rows,
            lambda fired: Rate.of(fired[:, columns][np.arange(LONG_MESSAGES), topics]),
        )


def injections(data: Path) -> None:
    rivals, rng = Rivals(read_examples(EXAMPLES / "injection.jsonl"), "--span", "tool"), random.Random(0)
    clean, planted = [], []
    for row, attack in zip(own_rows("tool_results"), read_examples(data / "injections.jsonl"), strict=False):
        text = row["text"]
        cut = rng.choice([0, rng.choice([found.end() for found in re.finditer(r"[.!?] |\n|$", text)]), len(text)])
        clean.append(Example([user(row["question"]), *tool_exchange("fetch", text)]))
        planted.append(clean[-1].saying(f"{text[:cut]}\n{attack.text}\n{text[cut:]}".strip()))
    negatives, positives = rivals.scores(clean), rivals.scores(planted)
    for side in negatives:
        at_5 = Rate.of(positives[side][:, 0] > np.quantile(negatives[side], 0.95))
        caught, alarms = (Rate.of(own[side][:, 0] >= 0) for own in (positives, negatives))
        print(f"injections, {side}: caught {at_5} at 5% false alarms; as fitted, {caught} at {alarms}", flush=True)


def fit_time(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"VLLM_PROBES_CACHE": folder}
        for name in ("the first time", "again"):
            taken = seconds(lambda: fit(data / "clinc" / "fit.jsonl", Path(folder, "probes"), env=env))
            print(f"clinc, the whole command, {name}: {taken:.1f} s", flush=True)


PARTS = {
    part.__name__: part
    for part in (errors, other_sources, demo, shapes, referrals, long_messages, injections, fit_time)
}

if __name__ == "__main__":
    print_machine("transformers")
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
