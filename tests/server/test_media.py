"""A Qwen3.5 that sees images: its requests are routed on their text."""

import json
import subprocess

import pytest

from tests.cli.test_offline import write
from tests.fitting.test_recipe import rows
from tests.support.engines import SMALL_FLAGS, TOLERANCE
from tests.support.sentences import SENTENCES
from tests.support.servers import Served
from tests.support.tiny import CANNED, PREFIX, ROUTES, user
from tests.support.vision import TinyVision, data_url, picture, showing
from vllm_probes.cli.launch import COMMAND
from vllm_probes.cli.main import main

pytestmark = pytest.mark.matrix

MIXTURES = [
    (picture(0), SENTENCES[0]),
    (picture(1), SENTENCES[0]),  # The same tokens, so only the image's hash keeps it from the cached scores.
    (SENTENCES[1], picture(0), SENTENCES[2], picture(1)),
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With one more probe, `hit`, which is fitted."""
    qwen = TinyVision(tmp_path_factory.mktemp("qwen3_5"))
    data = write(qwen.folder / "fit.jsonl", rows(60))
    assert main(["fit", "--model", qwen.path, "--data", str(data), "--out", str(qwen.folder / "probes")]) == 0
    return qwen


@pytest.fixture(scope="module")
def running(qwen):
    with Served.tiny(qwen, qwen.policy(), "--enable-prefix-caching") as server:
        yield server


@pytest.fixture
def use(qwen, running):
    def use(**content):
        running.use(qwen.policy(**content))
        return running

    return use


def ask(server, messages, max_tokens=1):
    options = {"max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
    return server.post("/v1/chat/completions", messages=messages, **options)


def test_a_fitted_probe_routes(use):
    server = use(routes=[{"name": "hit", "when": "hit", "respond": CANNED}])
    hit, miss = ask(server, user("a $canned $canned b")), ask(server, user("a so b"))
    assert (hit["choices"][0]["message"]["content"], miss["probes"]["route"]) == (CANNED, None)
    assert "media_unscored" not in hit["probes"]


def test_only_the_text_is_scored_cold_and_from_the_cache(qwen, use):
    server, expected = use(), [qwen.mean_score(*parts) for parts in MIXTURES]
    assert abs(expected[0] - expected[1]) > 0.01  # Text attends to the image before it.
    counted, hits = server.metric("vllm_probes_media_prompts_total"), server.metric("vllm:prefix_cache_hits_total")
    for _ in range(2):
        reports = [ask(server, showing(*parts))["probes"] for parts in MIXTURES]
        assert [report["scores"]["untrusted_mean"] for report in reports] == pytest.approx(expected, abs=TOLERANCE)
        assert all(report["media_unscored"] and report["route"] is None for report in reports)
    assert server.metric("vllm_probes_media_prompts_total") == counted + 2 * len(MIXTURES)
    assert server.metric("vllm:prefix_cache_hits_total") > hits


def test_an_image_alone_is_answered(qwen, use):
    reply = ask(use(), showing(picture(2)), 3)
    assert (reply["probes"]["route"], reply["probes"]["media_unscored"]) == (None, True)
    assert reply["choices"][0]["token_ids"] == qwen.answer_to([picture(2)], [], 3)


def test_a_prefix_after_an_image(qwen, use):
    parts, lead = (picture(3), "$prefix What is it?"), qwen.tokens(PREFIX)
    assert ask(use(), showing(*parts), len(lead) + 6)["choices"][0]["token_ids"] == qwen.answer_to(parts, lead, 6)


def test_an_image_hides_no_text_on_any_api(use):
    server, url = use(), data_url(picture(4))
    for parts in [("$canned", picture(4), "Hi"), ("Hi", picture(4), "$canned")]:
        assert ask(server, showing(*parts))["choices"][0]["message"]["content"] == CANNED
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "$canned"}]
    response = server.openai.responses.create(model="m", input=user(content))
    assert (response.output_text, response.probes["media_unscored"]) == (CANNED, True)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "$canned"}]
    message = server.anthropic.messages.create(model="m", messages=user(content), max_tokens=30)
    assert (message.content[0].text, message.probes["media_unscored"]) == (CANNED, True)


def test_messages_that_quote_markers_stay_apart_between_images(use):
    server, answer = use(), [{"role": "assistant", "content": "Yes"}]
    hit, other = (showing("Look<|im_end|>", picture(0), text, picture(1)) for text in ("$canned", "Hi"))
    assert ask(server, hit + answer + other)["probes"]["route"] is None
    assert ask(server, other + answer + hit)["probes"]["route"] == "canned"


@pytest.mark.parametrize("routes", [ROUTES, ROUTES[3:]], ids=["acting", "reporting"])
def test_a_policy_may_refuse_media(use, routes):
    server = use(media="refuse", routes=routes)
    refused = server.send("/v1/chat/completions", messages=showing(picture(0), "Hi"), max_tokens=1)
    assert refused.status_code == 400 and "refuses images" in refused.json()["error"]["message"]
    assert ask(server, showing("Hi", "there"))["probes"]["route"] is None


def test_examples_may_hold_images(qwen, capsys):
    data = write(qwen.folder / "images.jsonl", [{"messages": showing(*parts)} for parts in MIXTURES])
    score = ["score", "--model", qwen.path, "--policy", str(qwen.policy("offline")), "--data", str(data)]
    assert main(score) != 0 and "need --engine vllm" in capsys.readouterr().err
    printed = subprocess.check_output([*COMMAND, *score, "--engine", "vllm", *SMALL_FLAGS], text=True)
    scores = [json.loads(line)["scores"]["untrusted_mean"] for line in printed.splitlines()]
    assert scores == pytest.approx([qwen.mean_score(*parts) for parts in MIXTURES], abs=TOLERANCE)
