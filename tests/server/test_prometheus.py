"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes the real server."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.servers import eventually
from tests.support.tiny import MONITORS, ROUTES

DEPLOY = Path(__file__).parents[2] / "deploy"
pytestmark = pytest.mark.skipif(
    not shutil.which("prometheus") and not os.environ.get("CI"), reason="needs prometheus on PATH"
)


@pytest.fixture
def prometheus(running, tmp_path):
    job = {"job_name": "vllm", "static_configs": [{"targets": [running.url.removeprefix("http://")]}]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        try:
            reply = requests.get(f"http://{address}/api/v1/query", {"query": expression})
        except requests.ConnectionError:
            return []
        assert reply.status_code in (200, 503), reply.text
        return reply.json()["data"]["result"] if reply.ok else []

    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as process:
        try:
            eventually(lambda: query("up == 1"))
            yield query
        finally:
            process.terminate()


def test_every_query_has_data_and_a_bad_edit_raises_its_alert(tiny, use, prometheus):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        to = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        server = use(monitors=MONITORS, routes=[ROUTES[0], ROUTES[3] | {"handoff": to}])
        assert server.send("/v1/completions", prompt="So $report").status_code == 502
    server.chat("$canned"), server.chat("Hi", extra_body={"allowed_token_ids": tiny.tokens("$leak")})
    panels = [
        target["expr"]
        for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]
        for target in panel["targets"]
    ]
    measures = [
        rule["expr"].rpartition(" > ")[0]
        for rule in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
    ]
    for expression in panels + measures:
        assert eventually(lambda: [each for each in prometheus(expression) if each["value"][1] != "NaN"])  # noqa: B023
    tiny.policy(mode="wrong")
    assert eventually(lambda: prometheus('ALERTS{alertname="PolicyEditNotApplied"}'))
