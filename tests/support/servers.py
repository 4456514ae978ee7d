"""Real servers, and real clients for them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import SMALL_FLAGS
from vllm_probes.cli.launch import Server
from vllm_probes.routing.deployment import Deployment

KEY = "test-key"


class Served(Server):
    @classmethod
    def tiny(cls, tiny, policy, *flags, **env):
        server = cls.routed(
            tiny.path,
            policy,
            [*SMALL_FLAGS, "--served-model-name", "m", "--api-key", KEY, *flags],
            # A connection that the server closes as idle could be one that a client has just reused.
            {"OMP_NUM_THREADS": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"} | env,
        )
        return server.with_clients(KEY)

    def with_clients(self, key):
        self.session.headers["Authorization"] = f"Bearer {key}"
        self.openai = openai.OpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0, timeout=120)
        self.anthropic = anthropic.Anthropic(base_url=self.url, auth_token=key, max_retries=0, timeout=120)
        return self

    def use(self, policy):
        self.wait_for_policy(Deployment.load(policy).digest)

    def chat(self, text, **options):
        return self.openai.chat.completions.create(
            **{"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 26, "temperature": 0}
            | options
        )

    def send(self, path, **body):
        return self.session.post(self.url + path, json={"model": "m"} | body)

    def ask(self, prompts, max_tokens):
        def one(prompt):
            reply = self.post(
                "/v1/completions", prompt=prompt, max_tokens=max_tokens, temperature=0, return_token_ids=True
            )
            return reply["choices"][0]["token_ids"], reply["probes"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(one, prompts))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.session.get(self.url + "/metrics").text)
        return sum(
            each.value
            for family in families
            for each in family.samples
            if each.name == name and labels.items() <= each.labels.items()
        )


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "never happened"
        time.sleep(0.05)
    return result


def audit_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
