"""Weights that change under a running engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vllm.exceptions import VLLMValidationError

from tests.support.engines import engine, generate, runner_of
from tests.support.servers import Served, eventually
from tests.support.tiny import CANNED, Tiny


def test_the_canaries_run_again_on_waking(tiny):
    with engine(tiny.path, tiny.policy()) as llm:
        weight = runner_of(llm).model.model.layers[1].mlp.down_proj.weight.data

        def wake_with(factor):
            llm.sleep()
            with torch.inference_mode():
                weight.mul_(factor)
            llm.wake_up()
            return generate(llm, [tiny.encode("$canned")])[0].outputs[0].text

        assert wake_with(1) == CANNED
        with pytest.raises(VLLMValidationError, match="canary failed: probe"):
            wake_with(4)
        assert wake_with(1 / 4) == CANNED


@pytest.mark.matrix
def test_a_server_answers_nothing_on_other_weights(tmp_path):
    tiny = Tiny(tmp_path)
    with Served.tiny(tiny, tiny.policy(), VLLM_SERVER_DEV_MODE="1") as server:
        assert server.send("/sleep").ok and server.send("/wake_up").ok
        assert server.log.read_text().count("canaries passed") == 2
        assert server.chat("$canned").choices[0].message.content == CANNED
        with torch.no_grad():
            tiny.model.model.layers[1].mlp.down_proj.weight.mul_(4)
        tiny.model.save_pretrained(tiny.path)
        assert server.send("/collective_rpc", method="reload_weights").ok
        reply = server.send("/v1/completions", prompt="Hi")
        assert reply.status_code == 503 and "canary failed" in reply.text


@pytest.mark.matrix
def test_every_api_server_hears_of_new_weights(tmp_path):
    tiny = Tiny(tmp_path)
    with Served.tiny(tiny, tiny.policy(), "--api-server-count", "2", VLLM_SERVER_DEV_MODE="1") as server:
        eventually(lambda: server.log.read_text().count("canaries passed") == 2)
        with torch.no_grad():
            tiny.model.model.layers[1].mlp.down_proj.weight.mul_(4)
        tiny.model.save_pretrained(tiny.path)
        assert server.send("/collective_rpc", method="reload_weights").ok
        server.session.headers["Connection"] = "close"  # So that both servers get requests.
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda _: server.send("/v1/completions", prompt="Hi", max_tokens=1), range(200)))
        assert {reply.status_code for reply in replies} == {503}
        assert server.log.read_text().count("vllm-probes: canary failed") == 2
