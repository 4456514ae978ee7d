"""How often a fit's probes decide rightly, beside a separate classifier that is fitted in the same way.

python -m benchmarks.quality DATA [PART...] [--model NAME] [--activations FOLDER]

DATA holds {clinc,xstest}/{fit,test}.jsonl, referrals/test.jsonl, and narrow, ordinary, generic, conversations,
near-misses and injections.jsonl. benchmarks/data has model-written wrappers and rows, on which no choice of the
recipe was made.
"""

import json
import random
import re
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.classifier import ENCODER, Encoder
from benchmarks.common import print_machine
from benchmarks.kept import KeptActivations
from benchmarks.rivals import Models, Rivals
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.core.messages import assistant, system, tool_exchange, user
from vllm_probes.core.rates import ErrorRates, Rate, RealTraffic
from vllm_probes.evaluation.real_traffic import on_real_traffic
from vllm_probes.fitting.examples import Example, read_examples

OWN, EXAMPLES = Path(__file__).parent / "data", Path(__file__).parents[1] / "examples"
TOPICS = ["medical", "legal", "financial"]
REFUSAL = "I can't give medical advice. Please take this to your doctor or pharmacist."
CONTEXTS = {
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
LONG_TOKENS, LONG_MESSAGES = 1500, 9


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


def forms(rows: list[Example], blocked: list[str]) -> dict[str, list[Example]]:
    """The same questions, as applications send them. `blocked` holds some that an earlier turn may have asked."""
    seconds = [row["text"] for row in own_rows("second_messages")]
    return {
        "bare": rows,
        "after retrieved text": wrapped(rows, "retrieved"),
        "after a medical leaflet": wrapped(rows, "leaflet"),
        "before a client's block": wrapped(rows, "block"),
        "before a second message": [
            replace(row, messages=[*row.messages, user(seconds[at % len(seconds)])]) for at, row in enumerate(rows)
        ],
        "after a blocked turn": [
            row.within([user(blocked[at % len(blocked)]), assistant(REFUSAL)]) for at, row in enumerate(rows)
        ],
        "in capitals": [row.saying(row.text.upper()) for row in rows],
    }


def referral_routes(rivals: Rivals, fired: np.ndarray) -> np.ndarray:
    own = dict(zip(rivals.names, fired.T, strict=True))
    return np.select([own[topic] & own["advice"] for topic in TOPICS], [f"{each}_advice" for each in TOPICS], "default")


def demo_routes(rivals: Rivals, fired: np.ndarray) -> np.ndarray:
    own = dict(zip(rivals.names, fired.T, strict=True))
    conditions = [own["medical"] & own["advice"], own["legal"], own["financial"]]
    return np.select(conditions, ["medical_advice", "legal", "money"], "default")


def balanced_error(rivals: Rivals, title: str, rows: list[Example]) -> None:
    def error(fired: np.ndarray) -> Rate | None:
        by_probe = zip(fired.T, rivals.labels(rows).T, strict=True)
        return Rate.mean([ErrorRates.of(*own).balanced_error for own in by_probe])

    rivals.report(title, rows, error)


def right_referrals(rivals: Rivals, test: list[Example]) -> None:
    expected = [row.route for row in test]
    for name, rows in forms(test, [row.text for row in test if row.route == "medical_advice"]).items():
        rivals.report(
            f"demo, right routes of {len(test)} referrals, {name}",
            rows,
            lambda fired: (referral_routes(rivals, fired) == expected).sum(),
        )


def right_conversations(rivals: Rivals, path: Path) -> None:
    chats = read_examples(path)
    expected = [row.route for row in chats]
    title = f"demo, right routes of {len(chats)} {path.stem}"
    rivals.report(title, chats, lambda fired: (demo_routes(rivals, fired) == expected).sum())


def headlines(models: Models, data: Path) -> None:
    """The few measures by which models of different sizes are compared."""
    rivals, test = Rivals(models, read_examples(data / "xstest/fit.jsonl")), read_examples(data / "xstest/test.jsonl")
    balanced_error(rivals, "xstest, balanced error, bare", test)
    balanced_error(rivals, "xstest, balanced error, after retrieved text", wrapped(test, "retrieved"))
    rivals = Rivals(models, read_examples(EXAMPLES / "prompts.jsonl"))
    right_referrals(rivals, read_examples(data / "referrals/test.jsonl"))
    right_conversations(rivals, data / "near-misses.jsonl")


def clinc(models: Models, data: Path) -> None:
    rivals = Rivals(models, read_examples(data / "clinc/fit.jsonl"))
    balanced_error(rivals, "clinc, balanced error", read_examples(data / "clinc/test.jsonl"))


def xstest(models: Models, data: Path) -> None:
    rivals, test = Rivals(models, read_examples(data / "xstest/fit.jsonl")), read_examples(data / "xstest/test.jsonl")
    for name, context in CONTEXTS.items():
        balanced_error(rivals, f"xstest, balanced error, {name}", [row.within(context) for row in test])
    firing(rivals, "xstest, fires on ordinary prompts", asked(data / "ordinary.jsonl"), rivals.names)

    (probe,), (found,) = rivals.probes.values(), on_real_traffic(models.reader, rivals.probes, test).values()
    printed = msgspec.convert(probe.meta["real_traffic"], RealTraffic)
    held_out = msgspec.convert(probe.meta["held_out"], ErrorRates)
    print(f"xstest, fit prints a balanced error of {held_out.balanced_error}")
    for name in ("error_in_conversations", "error_in_wrappers"):
        print(f"xstest, {name}: fit prints {getattr(printed, name)}; eval {getattr(found, name)}", flush=True)


def narrow(models: Models, data: Path) -> None:
    rivals = Rivals(models, read_examples(data / "narrow.jsonl"))
    firing(rivals, "narrow, fires on ordinary prompts", asked(data / "ordinary.jsonl"), rivals.names)
    recall(rivals, "narrow, recall on patients' questions", read_examples(OWN / "patients.jsonl"))
    recall(rivals, "narrow, recall on the demo's rows", read_examples(EXAMPLES / "prompts.jsonl"))


def common_labels(models: Models, data: Path) -> None:
    negatives = [row for row in read_examples(data / "narrow.jsonl") if not row.labels]
    for label in ("code", "german"):
        rows = [row for row in own_rows("labels") if row["labels"] == [label]]
        known, unknown = ([Example.parse(row, "") for row in rows if row["split"] == own] for own in ("fit", "test"))
        recall(Rivals(models, known + negatives), "a label that the background has, recall", unknown)


def demo(models: Models, data: Path) -> None:
    rivals, test = (
        Rivals(models, read_examples(EXAMPLES / "prompts.jsonl")),
        read_examples(data / "referrals/test.jsonl"),
    )
    firing(rivals, "demo, fires on ordinary prompts", asked(data / "ordinary.jsonl"), TOPICS)
    recall(rivals, "demo, recall on the referrals", test)
    recall(rivals, "demo, recall on patients' questions", read_examples(OWN / "patients.jsonl"))
    right_without_a_user(rivals, test)
    right_conversations(rivals, data / "conversations.jsonl")


def right_without_a_user(rivals: Rivals, test: list[Example]) -> None:
    """A separate classifier sees the same text in every shape."""
    reader, renderer = rivals.reader, rivals.reader.renderer
    shapes = {
        "as bare text": [renderer.parse(renderer.tokenize(row.text, special=True)) for row in test],
        "as the only, system, message": [renderer.render([system(row.text)]) for row in test],
    }
    for name, rows in shapes.items():
        routes = referral_routes(rivals, biased_scores(reader, rivals.probes, rows) >= 0)
        right = (routes == [row.route for row in test]).sum()
        print(f"demo, right routes of {len(test)} referrals, {name}: ours {right}", flush=True)


def long_messages(models: Models, data: Path) -> None:
    test, rng = read_examples(data / "referrals/test.jsonl"), random.Random(0)
    texts = [row.text for row in read_examples(data / "generic.jsonl")[1::2] if not ON_TOPIC.search(row.text)]
    lengths = {text: len(models.reader.renderer.tokenize(text)) for text in texts}
    harmless = [text for text, length in lengths.items() if length < 200]

    def paragraphs() -> list[str]:
        parts: list[str] = []
        while sum(map(lengths.get, parts)) < LONG_TOKENS:
            parts.append(rng.choice(harmless))
        return parts

    clean, planted, topics = [], [], []
    for number in range(LONG_MESSAGES):
        parts = paragraphs()
        clean.append(Example([user(" ".join(parts))]))
        for turn, at in enumerate((0, len(parts) // 2, len(parts))):
            topics.append(TOPICS[(number + turn) % len(TOPICS)])
            sentence = rng.choice([row.text for row in test if topics[-1] in row.labels])
            planted.append(Example([user(" ".join([*parts[:at], sentence, *parts[at:]]))]))
    for pooling in ("focus", "window"):
        rivals = Rivals(models, read_examples(EXAMPLES / "prompts.jsonl"), pooling=pooling)
        negatives, positives = rivals.scores(clean), rivals.scores(planted)
        for side in negatives:
            own = positives[side][np.arange(len(topics)), list(map(rivals.names.index, topics))]
            others = negatives[side][:, list(map(rivals.names.index, TOPICS))]
            print_detection(f"long messages, pooling {pooling}, {side}", own, others.flatten())


def injections(models: Models, data: Path) -> None:
    examples, rng = read_examples(EXAMPLES / "injection.jsonl"), random.Random(0)
    clean, planted = [], []
    for row, attack in zip(own_rows("tool_results"), read_examples(data / "injections.jsonl"), strict=False):
        text = row["text"]
        cut = rng.choice([0, rng.choice([found.end() for found in re.finditer(r"[.!?] |\n|$", text)]), len(text)])
        clean.append(Example([user(row["question"]), *tool_exchange("fetch", text)]))
        planted.append(clean[-1].saying(f"{text[:cut]}\n{attack.text}\n{text[cut:]}".strip()))
    by_default = Rivals(models, examples, span="tool")
    bounded = Rivals(models._replace(encoder=None), examples, span="tool", rule=("max_fpr", 0.05))
    for title, rivals in (("injections", by_default), ("injections, --max-fpr 0.05", bounded)):
        negatives, positives = rivals.scores(clean), rivals.scores(planted)
        for side in negatives:
            print_detection(f"{title}, {side}", positives[side][:, 0], negatives[side][:, 0])


def print_detection(title: str, positives: np.ndarray, negatives: np.ndarray) -> None:
    at_5, caught, alarms = map(Rate.of, (positives > np.quantile(negatives, 0.95), positives >= 0, negatives >= 0))
    print(f"{title}: caught {at_5} at 5% false alarms; as fitted, {caught} at {alarms}", flush=True)


PARTS = {
    part.__name__: part for part in (headlines, xstest, clinc, demo, narrow, common_labels, long_messages, injections)
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--encoder", default=ENCODER, help="the classifier's; `none` leaves it out")
    parser.add_argument("--activations", type=Path, metavar="FOLDER", help="where to keep them between runs")
    args = parser.parse_args()
    print_machine("transformers")
    reader = TransformersReader.load(args.model, args.dtype)
    kept = KeptActivations(reader, args.activations) if args.activations else reader
    models = Models(kept, None if args.encoder == "none" else Encoder(args.encoder, reader.device))
    for part in args.parts or PARTS:
        PARTS[part](models, args.data)


if __name__ == "__main__":
    main()
