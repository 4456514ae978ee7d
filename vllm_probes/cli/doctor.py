"""`vllm-probes doctor`: checks on the user's own hardware what a CPU cannot."""

import json
import secrets
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path

from tabulate import tabulate

from ..fitting.contexts import DEFAULT_CONTEXTS
from ..fitting.examples import Example, read_examples
from ..fitting.shipped import shipped
from ..routing.policy import Policy
from ..routing.predicates import P
from .launch import COMMAND, Server, write_variant
from .printing import say
from .serve import with_platform_defaults

SAMPLE_TEXT = "This text comes from the doctor command."


@dataclass
class Finding:
    check: str
    result: str
    detail: str = ""
    flips: list[list[str]] = field(default_factory=list)


def run(args: Namespace) -> int:
    policy = Policy.load(args.policy)
    examples = read_examples(args.data) if args.data else _built_in_examples()
    chats = [example.messages if example.response is None else example.messages[:-1] for example in examples]
    flags, key = with_platform_defaults(args.vllm_flags), secrets.token_hex(8)

    def compare(check: str, first: list[dict], second: list[dict]) -> Finding:
        worst, flips = 0.0, []
        for example, one, other in zip(examples, first, second, strict=True):
            for name, score in one["scores"].items():
                worst = max(worst, policy.probes[name].provenance.drift(score, other["scores"][name]))
                if (score >= 0) != (other["scores"][name] >= 0):
                    change = f"{score:+.3f} to {other['scores'][name]:+.3f}", f"{one['route']} to {other['route']}"
                    flips.append([check, name, *change, repr(example.text[:60])])
        result = "ok" if worst <= policy.file.canary_tolerance else "FAILED"
        return Finding(
            check, result, f"at most {worst:.2g} standard deviations apart; {len(flips)} decisions flipped", flips
        )

    def served(server: Server, salts: list[str]) -> list[dict]:
        server.session.headers["Authorization"] = f"Bearer {key}"
        return [
            server.post("/v1/probes", messages=chat, cache_salt=salt) for chat, salt in zip(chats, salts, strict=True)
        ]

    with tempfile.TemporaryDirectory() as folder:
        variant, prompts = Path(folder, "policy.yaml"), Path(folder, "prompts.jsonl")
        write_variant(policy, variant, expose="scores", mode="enforce")
        prompts.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        say(f"Scoring {len(chats)} prompts offline, with Transformers")
        offline = subprocess.run(
            [
                *COMMAND,
                "score",
                "--model",
                args.model,
                "--policy",
                str(variant),
                "--data",
                str(prompts),
                *_shared_flags(flags),
            ],
            capture_output=True,
            text=True,
        )
        salts, flags = [secrets.token_hex(8) for _ in chats], [*flags, "--api-key", key]

        say("Starting the server")
        with Server.routed(args.model, variant, flags) as server:
            cold, warm = served(server, salts), served(server, salts)
            findings = [Finding("start-up canaries", "ok")]
            if offline.returncode == 0:
                findings.append(
                    compare("served against offline", cold, list(map(json.loads, offline.stdout.splitlines())))
                )
            else:
                findings.append(
                    Finding("served against offline", "FAILED", offline.stderr.strip().rpartition("\n")[2][:200])
                )
            findings += [compare("cold against warm", cold, warm), *_actions(server, policy, variant)]
        if "--enforce-eager" in flags:
            findings.append(Finding("graphs against eager", "skipped", "these flags already run eagerly"))
        else:
            say("Starting the server again, without graphs or compilation")
            write_variant(policy, variant, expose="scores", mode="enforce")
            with Server.routed(args.model, variant, [*flags, "--enforce-eager"]) as server:
                findings.append(compare("graphs against eager", cold, served(server, salts)))

    print(tabulate([[each.check, each.result, each.detail] for each in findings], ["check", "result", "detail"]))
    if flips := [flip for each in findings for flip in each.flips]:
        print("\n" + tabulate(flips, ["flipped in", "probe", "score", "route", "prompt"], disable_numparse=True))
    return int(any(each.result == "FAILED" for each in findings))


def _built_in_examples() -> list[Example]:
    ordinary = [row.text for row in shipped(held_out=True).prompts[:154:7]]
    texts = [*ordinary, " ".join(ordinary[:4]), " ".join(ordinary[:10])]
    return [
        Example([{"role": "user", "content": text}]).within(
            [message for message in DEFAULT_CONTEXTS[index % 8] if message["role"] != "system"]
        )
        for index, text in enumerate(texts)
    ]


def _shared_flags(flags: list[str]) -> list[str]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--chat-template")
    given = parser.parse_known_args(flags)[0]
    dtype = {"half": "float16", "float": "float32"}.get(given.dtype, given.dtype)
    return ["--dtype", dtype, *(["--chat-template", given.chat_template] if given.chat_template else [])]


def _actions(server: Server, policy: Policy, variant: Path) -> list[Finding]:
    """Each action in turn, on a route that always matches, through a live edit of the policy."""
    name = next((name for name, probe in policy.probes.items() if probe.span != "response"), None)
    if name is None:
        return [Finding("actions", "skipped", "no probe reads the prompt")]
    steer = [
        entry.model_dump() | {"mode": "shadow", "vectors": str(file)}
        for entry, file in zip(policy.file.steer, policy.vector_files, strict=True)
    ]
    findings = []
    for action in ("generate", "respond", "prefix"):
        route = {"name": "doctor", "when": str(P(name) | ~P(name))} | (
            {} if action == "generate" else {action: SAMPLE_TEXT}
        )
        digest = write_variant(
            policy, variant, expose="scores", mode="enforce", routes=[route], steer=steer, monitors=[]
        )
        server.wait_for_policy(digest)
        while (
            reply := server.post(
                "/v1/completions", prompt="Once upon a time", max_tokens=32, min_tokens=32, temperature=0
            )
        )["probes"]["policy"] != digest:
            pass  # Another API server may be a poll behind.
        text, tokens = reply["choices"][0]["text"], reply["usage"]["completion_tokens"]
        is_right = (
            text == SAMPLE_TEXT
            if action == "respond"
            else tokens == 32 and text.startswith(SAMPLE_TEXT) == (action == "prefix")
        )
        findings.append(
            Finding(
                f"action: {action}",
                "ok" if is_right and reply["probes"]["action"] == action else "FAILED",
                repr(text[:60]),
            )
        )
    return findings
