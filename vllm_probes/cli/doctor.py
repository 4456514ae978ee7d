"""`vllm-probes doctor`: checks on the user's own hardware what a CPU cannot."""

import json
import secrets
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from tabulate import tabulate

from ..core.messages import user
from ..fitting.contexts import DEFAULT_CONTEXTS
from ..fitting.examples import Example, read_examples
from ..fitting.shipped import shipped
from ..routing.policy import Policy
from ..routing.predicates import P
from .launch import COMMAND, Server, write_variant
from .printing import say
from .serve import with_platform_defaults
from .sharing import flags_for_sharing

SAMPLE_TEXT, SAMPLE_TOKENS = "This text comes from the doctor command.", 32


class Report(msgspec.Struct):
    route: str | None
    scores: dict[str, float]
    action: str = ""
    policy: str = ""


class Choice(msgspec.Struct):
    text: str
    token_ids: list[int]


class Completion(msgspec.Struct):
    choices: list[Choice]
    probes: Report


@dataclass
class Finding:
    check: str
    result: str
    detail: str = ""
    flips: list[list[str]] = field(default_factory=list)


def run(args: Namespace) -> int:
    examples = read_examples(args.data) if args.data else _built_in_examples()
    findings = []
    with tempfile.TemporaryDirectory() as folder:
        for finding in Doctor(args.model, Policy.load(args.policy), examples, Path(folder)).examine(args.vllm_flags):
            print(f"{finding.check:<22}  {finding.result:<7}  {finding.detail}".rstrip(), flush=True)
            findings.append(finding)
    if flips := [flip for each in findings for flip in each.flips]:
        print("\n" + tabulate(flips, ["flipped in", "probe", "score", "route", "prompt"], disable_numparse=True))
    return int(any(each.result == "FAILED" for each in findings))


class Doctor:
    def __init__(self, model: str, policy: Policy, examples: list[Example], folder: Path) -> None:
        self.model, self.policy, self.examples, self.folder = model, policy, examples, folder
        self.chats = [example.messages if example.response is None else example.messages[:-1] for example in examples]
        self.key, self.salts = secrets.token_hex(8), [secrets.token_hex(8) for _ in examples]

    def examine(self, given: list[str]) -> Iterator[Finding]:
        flags = with_platform_defaults(given)
        sharing, has_graphs = flags_for_sharing(self.model, flags), "--enforce-eager" not in flags
        flags += sharing or []
        with ExitStack() as stack:
            offline = stack.enter_context(ThreadPoolExecutor(1)).submit(self._score_offline, flags)
            if sharing is None:
                offline.exception()  # Waits until its memory is free.
            eager = self._start("eager", [*flags, "--enforce-eager"]) if has_graphs and sharing is not None else None
            if eager:
                stack.callback(eager.stop)
            with self._start("main", flags) as server:
                yield Finding("start-up canaries", "ok")
                cold = self._score(server)
                yield self._compare("cold against warm", cold, self._score(server))
                yield from self._try_actions(server)
            try:
                yield self._compare("served against offline", cold, offline.result())
            except subprocess.CalledProcessError as error:
                yield Finding("served against offline", "FAILED", error.stderr.strip().rpartition("\n")[2][:200])
            if has_graphs:
                with eager or self._start("eager", [*flags, "--enforce-eager"]) as server:
                    yield self._compare("graphs against eager", cold, self._score(server))
            else:
                yield Finding("graphs against eager", "skipped", "these flags already run eagerly")

    def _variant(self, name: str, **changes: object) -> tuple[Path, str]:
        path = self.folder / f"{name}.yaml"
        return path, write_variant(self.policy, path, expose="scores", mode="enforce", **changes)

    def _start(self, name: str, flags: list[str]) -> Server:
        say(f"Starting the {name} server")
        server = Server.routed(self.model, self._variant(name)[0], [*flags, "--api-key", self.key])
        server.session.headers["Authorization"] = f"Bearer {self.key}"
        return server

    def _score(self, server: Server) -> list[Report]:
        return [
            msgspec.convert(server.post("/v1/probes", messages=chat, cache_salt=salt), Report)
            for chat, salt in zip(self.chats, self.salts, strict=True)
        ]

    def _score_offline(self, flags: list[str]) -> list[Report]:
        say(f"Scoring {len(self.chats)} prompts offline, with Transformers")
        prompts, policy = self.folder / "prompts.jsonl", self._variant("offline")[0]
        prompts.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in self.chats))
        arguments = ["--model", self.model, "--policy", str(policy), "--data", str(prompts), *_shared_flags(flags)]
        lines = subprocess.run([*COMMAND, "score", *arguments], capture_output=True, text=True, check=True).stdout
        return msgspec.json.Decoder(Report).decode_lines(lines)

    def _compare(self, check: str, first: list[Report], second: list[Report]) -> Finding:
        worst, flips = 0.0, []
        for example, one, other in zip(self.examples, first, second, strict=True):
            for name, score in one.scores.items():
                worst = max(worst, self.policy.probes[name].provenance.drift(score, other.scores[name]))
                if (score >= 0) != (other.scores[name] >= 0):
                    change = f"{score:+.3f} to {other.scores[name]:+.3f}", f"{one.route} to {other.route}"
                    flips.append([check, name, *change, repr(example.text[:60])])
        detail = f"at most {worst:.2g} standard deviations apart; {len(flips)} decisions flipped"
        return Finding(check, "ok" if worst <= self.policy.file.canary_tolerance else "FAILED", detail, flips)

    def _try_actions(self, server: Server) -> Iterator[Finding]:
        """Each in turn, on a route that always matches, through a live edit of the policy."""
        name = next((name for name, probe in self.policy.probes.items() if probe.span != "response"), None)
        if name is None:
            yield Finding("actions", "skipped", "no probe reads the prompt")
            return
        for action in ("generate", "respond", "prefix"):
            route = {"name": "doctor", "when": str(P(name) | ~P(name))}
            route |= {} if action == "generate" else {action: SAMPLE_TEXT}
            digest = self._variant("main", routes=[route], steer=[], monitors=[])[1]
            server.wait_for_policy(digest)
            while (reply := _complete(server)).probes.policy != digest:
                pass  # Another API server may be a poll behind.
            text, is_whole = reply.choices[0].text, len(reply.choices[0].token_ids) == SAMPLE_TOKENS
            is_right = is_whole and text.startswith(SAMPLE_TEXT) == (action == "prefix")
            is_right = (text == SAMPLE_TEXT if action == "respond" else is_right) and reply.probes.action == action
            yield Finding(f"action: {action}", "ok" if is_right else "FAILED", repr(text[:60]))


def _complete(server: Server) -> Completion:
    options = {"max_tokens": SAMPLE_TOKENS, "min_tokens": SAMPLE_TOKENS, "temperature": 0, "return_token_ids": True}
    prompt = server.post("/tokenize", messages=[user("Tell me a story.")])["tokens"]  # Bare text may be refused.
    return msgspec.convert(server.post("/v1/completions", prompt=prompt, **options), Completion)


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
