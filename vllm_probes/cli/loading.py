"""What the offline commands share: the model and the examples."""

from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path

from ..capture.reader import Reader
from ..core.messages import Message
from ..core.spec import ProbeSpec
from ..core.verification import check_lora, check_probes
from ..fitting.contexts import own_contexts
from ..fitting.examples import Example, read_contexts, read_examples, respell
from ..fitting.mistakes import conflicts, label_counts, similar_labels
from ..routing.deployment import Deployment
from ..routing.policy import BASE, Policy
from ..routing.weights import MAX_PROBES
from .printing import say


def lora_of(args: Namespace) -> tuple[str | None, str | None]:
    """The adapter's name and path. Without a name it goes by its folder's."""
    if not args.lora:
        return None, None
    name, _, path = args.lora.rpartition("=")
    return name or Path(path).name, path


def open_reader(args: Namespace) -> AbstractContextManager[Reader]:
    from .served_template import quiet_vllm, served_renderer  # Transformers is slow to import.

    template = args.chat_template.read_text(encoding="utf-8") if args.chat_template else None
    reader: Reader
    say(f"Loading {args.model}")
    if args.engine == "vllm":
        from .serve import with_probes

        flags = with_probes(
            {"taps": [0], "embedded": True},
            [*args.vllm_flags, *(["--dtype", args.dtype] if args.dtype != "auto" else [])],
        )
        quiet_vllm()
        from ..engine.vllm_reader import VllmReader

        reader = VllmReader(args.model, flags, lora_of(args)[1], template)
    else:
        from transformers.utils import logging

        from ..capture.transformers_reader import TransformersReader

        logging.disable_progress_bar()
        reader = TransformersReader.load(
            args.model, args.dtype, lora_of(args)[1], served_renderer(args.model, template)
        )
    reader.shows_progress = True
    return closing(reader)


def verify(
    reader: Reader, probes: Mapping[str, ProbeSpec], allow_model_mismatch: bool, checks_adapter: bool = True
) -> None:
    check_probes(probes, reader.config, lambda: reader.fingerprint, allow_model_mismatch)
    if checks_adapter and not allow_model_mismatch:
        check_lora(probes, reader.lora_fingerprint)


def verified_set(reader: Reader, policy: Policy, args: Namespace) -> str:
    """The policy's probe set for this model and adapter."""
    name = policy.probe_set(lora_of(args)[0])
    verify(
        reader, policy.probe_sets[name], policy.file.allow_model_mismatch, checks_adapter=name != BASE or not args.lora
    )
    return name


def policy_of(args: Namespace, path: Path | None = None) -> Policy:
    return Deployment.load(path or args.policy).policy(args.tenant)


def listed(paths: Sequence[Path]) -> str:
    return " and ".join(map(str, paths))


def load_examples(paths: Sequence[Path], names: Iterable[str] = ()) -> list[Example]:
    """Also prints the label counts and whatever looks like a mistake."""
    names, path = list(names), listed(paths)
    examples, changes = respell([example for each in paths for example in read_examples(each)], names)
    counts = label_counts(examples)
    if len(counts) > MAX_PROBES:
        raise ValueError(f"{path} has {len(counts)} labels, past the limit of {MAX_PROBES}; are the columns swapped?")
    tallies = [
        *(f"{label} {count}" for label, count in counts.items()),
        f"no label {sum(not example.labels for example in examples)}",
    ]
    say(f"{path}: {len(examples)} rows: {', '.join(tallies)}")
    notes = [
        f"the labels '{old}' and '{new}' differ only in case; reading both as '{new}'" for old, new in changes.items()
    ]
    notes += [f"the label '{label}' has no probe" for label in counts if names and label not in names]
    for note in [*notes, *similar_labels(list(dict.fromkeys([*names, *counts]))), *conflicts(examples)]:
        say(f"warning: {note}")
    return examples


def load_contexts(args: Namespace) -> list[list[Message]]:
    return own_contexts(args.system_prompt, read_contexts(args.contexts) if args.contexts else [])
