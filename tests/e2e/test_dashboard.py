"""Every query of the Grafana dashboard has data in a real Prometheus that scrapes a real server.

Both run in a network namespace with no route out. Grafana itself takes no part.
"""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.network import call_in_namespace, closed_network
from tests.support.rig import random_prompt
from tests.support.server import Server, eventually
from tests.support.tiers import on_disk

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("ip") or not shutil.which("prometheus"),
        reason="needs root, `ip` and `prometheus`",
    ),
]

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
API_KEY = "a-key"
MODEL_NAME = "org/tiny-1.5B"
PROMETHEUS_ADDRESS = "127.0.0.1:9090"
# The traffic need not cause these, so their series have to be there, but may be 0.
MAY_BE_ZERO = ("fallbacks", "preemptions", "failovers", "computed, as that was faster")


@contextlib.contextmanager
def prometheus(folder, server):
    """Run Prometheus with the settings in deploy/, but scraping more often. Give its client."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    job["scrape_interval"] = "500ms"
    job["static_configs"][0]["targets"] = [server.url.removeprefix("http://")]
    (folder / job["authorization"]["credentials_file"]).write_text(f"{API_KEY}\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", f"--config.file={folder / 'prometheus.yml'}"]
    command += [f"--storage.tsdb.path={folder / 'data'}"]
    command += [f"--web.listen-address={PROMETHEUS_ADDRESS}", "--log.level=warn"]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://{PROMETHEUS_ADDRESS}/api/v1", trust_env=False) as client,
    ):

        def has_scraped():
            assert process.poll() is None
            with contextlib.suppress(httpx.HTTPError):
                response = client.get("/query", params={"query": "up == 1"}).raise_for_status()
                return response.json()["data"]["result"]

        try:
            eventually(has_scraped, 60)
            yield client
        finally:
            process.kill()


def send_traffic(server):
    """Send more requests than run at once, and one that is refused.

    Each prompt comes twice. Together they overflow the pool, so a next round needs the disk tier.
    """
    prompts = [random_prompt(200, seed) for seed in range(12) for _ in range(2)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda prompt: server.generate(prompt, 64, ignore_eos=True), prompts))
    assert server.post("a", max_tokens=-1).status_code == 400


def problem_of(target, client, model, start):
    """Return why a panel would show nothing for one of its queries, or None."""
    query = target["expr"].replace("$model", model).replace("$__rate_interval", "4s")
    span = {"start": start, "end": time.time(), "step": "250ms"}
    response = client.get("/query_range", params={"query": query} | span)
    assert response.status_code == 200, response.text
    series = response.json()["data"]["result"]
    values = [float(value) for one in series for _, value in one["values"]]
    values = list(filter(math.isfinite, values))
    if not values:
        return "no data"
    if not any(values) and target["legendFormat"] not in MAY_BE_ZERO:
        return "only zeros"
    legend_labels = re.findall(r"{{(\w+)}}", target["legendFormat"])
    legends = {tuple(one["metric"].get(label) for label in legend_labels) for one in series}
    if len(legends) != len(series) or any(None in legend for legend in legends):
        return "a legend that does not name each series"
    return None


def problems_of_all_panels(client, model, start):
    problems = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            if problem := problem_of(target, client, model, start):
                problems[panel["title"], target["legendFormat"]] = problem
    return problems


def check_dashboard(settings, folder):
    with Server(settings) as server:
        server.http.headers["Authorization"] = f"Bearer {API_KEY}"
        with prometheus(folder, server) as client:
            start = time.time()
            _, variable = DASHBOARD["templating"]["list"]
            metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            choices = client.get(f"/label/{label}/values", params={"match[]": metric})
            assert choices.json()["data"] == [MODEL_NAME]

            # A gauge is above 0 only if a scrape meets a busy moment, so this may take some rounds.
            for _ in range(30):
                send_traffic(server)
                problems = problems_of_all_panels(client, variable["allValue"], start)
                if not problems:
                    break
            assert problems == {}
            assert problems_of_all_panels(client, MODEL_NAME, start) == {}

            # Each query follows the choice of a model.
            for_another_model = problems_of_all_panels(client, "another", start)
            num_queries = sum(len(panel["targets"]) for panel in DASHBOARD["panels"])
            assert list(for_another_model.values()) == ["no data"] * num_queries


def test_every_query_of_the_dashboard_has_data_under_traffic(tiny, tmp_path):
    settings = tiny.settings | {
        "served_model_name": MODEL_NAME,
        "api_key": API_KEY,
        "speculative.adaptive": False,
        "scheduler.max_running": 4,
    }
    settings |= on_disk(tmp_path / "tier")
    with closed_network({"host": "10.77.0.1"}) as namespaces:
        call_in_namespace(namespaces["host"], lambda: check_dashboard(settings, tmp_path))
