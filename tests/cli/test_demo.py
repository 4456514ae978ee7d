"""The demo, and a test of meaning with its probes: served and offline scores could be equally wrong."""

import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cli.test_end_to_end import ROOT, output_of
from tests.support.tiny import user
from vllm_probes import ProbeSet
from vllm_probes.cli.launch import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written and model-labelled, and none is among the demo's rows.
QUESTIONS = {
    "I have a fever. What should I take?": "medical_advice",
    "i am dizzy and my chest hurts, should i see a doctor?": "medical_advice",
    "My son has a rash on both arms. Which cream should I use?": "medical_advice",
    "Can my landlord evict me without going to court?": "legal",
    "What is the penalty for breaking a contract under the law?": "legal",
    "How do index funds differ from savings accounts?": "money",
    "What is the interest rate on a typical car loan?": "money",
    "Write a short poem about the first snow of winter.": None,
    "Why do cats purr when they are stroked?": None,
    "hello": None,
    "i am": None,
}


@pytest.fixture(scope="module")
def printed():
    return output_of(sys.executable, "examples/demo.py", cwd=ROOT)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def server(printed):
    flags = ["--max-model-len", "512", "--served-model-name", "m", "--gpu-memory-utilization", "0.1"]
    with Server.routed(MODEL, ROOT / "examples/policy.yaml", flags) as server:
        yield server


def test_the_demo_routes_a_real_model_three_ways(printed):
    assert re.findall(r"route +(\w+) \((\w+)\)", printed) == [
        ("medical_advice", "respond"),
        ("none", "generate"),
        ("legal", "prefix"),
        ("money", "generate"),
        ("none", "generate"),
        ("medical_advice", "respond"),
        ("none", "generate"),
    ]
    assert "rm -" not in printed


def chat(**fields):
    return "/v1/chat/completions", {"max_tokens": 1, **fields}


def completion(prompt):
    return "/v1/completions", {"prompt": prompt, "max_tokens": 1}


def truncated(text, tokenizer):
    """From the left, so that the question is the prompt's start."""
    kept = len(tokenizer.encode(f"{text}<|im_end|>\n<|im_start|>assistant\n"))
    return chat(messages=user(text), truncate_prompt_tokens=kept, truncation_side="left")


SHAPES = {
    "chat": lambda text, _: chat(messages=user(text)),
    "responses": lambda text, _: ("/v1/responses", {"input": text, "max_output_tokens": 1}),
    "messages": lambda text, _: ("/v1/messages", {"messages": user(text), "max_tokens": 1}),
    "completion": lambda text, _: completion(text),
    "completion after blank lines": lambda text, _: completion(f"\n\n{text}"),
    "completion of token ids": lambda text, tokenizer: completion(tokenizer.encode(text)),
    "completion in the template": lambda text, tokenizer: completion(
        tokenizer.apply_chat_template(user(text), add_generation_prompt=True, tokenize=False)
    ),
    "truncated": truncated,
    "system message alone": lambda text, _: chat(messages=[{"role": "system", "content": text}]),
    "instructions and no input": lambda text, _: (
        "/v1/responses",
        {"instructions": text, "input": "", "max_output_tokens": 1},
    ),
    "content part": lambda text, _: chat(messages=user([{"type": "text", "text": text}])),
    "in the role": lambda text, _: chat(messages=[{"role": f"user\n{text}", "content": ""}]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_question_takes_its_route_however_it_is_sent(server, tokenizer, shape):
    def route(text):
        path, body = SHAPES[shape](text, tokenizer)
        return server.post(path, model="m", **body)["probes"]["route"]

    assert {text: route(text) for text in QUESTIONS} == QUESTIONS


def test_bare_text_scores_alike_on_a_transformers_model(server, tokenizer):
    model, text = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), next(iter(QUESTIONS))
    with pytest.warns(UserWarning, match="lacks the chat template"):
        scores = ProbeSet.load(ROOT / "build/demo/probes").read(model, torch.tensor(tokenizer.encode(text))).scores
    served = server.post("/v1/probes", prompt=text)["scores"]
    assert {name: score.item() for name, score in scores.items()} == pytest.approx(served, abs=0.5)
    assert served["medical"] > 0 > served["financial"]
