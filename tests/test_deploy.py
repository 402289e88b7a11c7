"""The files in deploy/ hold valid settings and flags, and agree with each other. Nothing starts."""

import inspect
import json
import re
import shlex
import subprocess
import textwrap
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from splitflash.cli import app
from splitflash.cli.options import Flags
from splitflash.config.load import load_config
from splitflash.config.schema import Config

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
# Each file of deploy/topologies has its numbers of prefill and decode workers here.
TOPOLOGIES = {
    "aggregated": (0, 1),
    "1p1d": (1, 1),
    "2p2d": (2, 2),
    "qwen3-8b-gpu": (1, 1),
    "muse-spark-gpu": (1, 1),
}

LAUNCHER = yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())
MANIFEST = {doc["kind"]: doc for doc in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())}
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()

CLUSTER = MANIFEST["RayCluster"]["spec"]
ROUTER_POD = MANIFEST["Deployment"]["spec"]["template"]
(ROUTER,) = ROUTER_POD["spec"]["containers"]
RAY_PODS = [group["template"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]


def config_served_by(script: str, local_folders: dict[str, Path]) -> Config:
    """Return the config of the `splitflash serve` in a script.

    `local_folders` maps the folders that the script names to their copies on this machine.
    """
    (flags,) = re.findall(r"splitflash serve\b(.*)", script)
    for deployed_folder, local_folder in local_folders.items():
        flags = flags.replace(deployed_folder, shlex.quote(str(local_folder)))
    command = typer.main.get_command(app).commands["serve"]
    values = command.make_context("serve", shlex.split(flags)).params
    if values["config"]:
        values["config"] = Path(values["config"])
    model_values = {name: values.pop(name) for name in inspect.signature(Flags).parameters}
    return Flags(**model_values).load(**values)


def selects(selector: dict[str, str], pod: dict) -> bool:
    return selector.items() <= pod["metadata"]["labels"].items()


@pytest.fixture
def pod_config(tmp_path) -> Config:
    for name, text in MANIFEST["ConfigMap"]["data"].items():
        (tmp_path / name).write_text(text)
    (mount,) = [mount for mount in ROUTER["volumeMounts"] if mount["name"] == "config"]
    return config_served_by(ROUTER["args"][0], {mount["mountPath"]: tmp_path})


@pytest.mark.parametrize("file", sorted(DEPLOY.glob("topologies/*")), ids=lambda file: file.stem)
def test_a_topology_is_what_its_name_says(file):
    config = load_config(file)
    assert (config.prefill.replicas, config.decode.replicas) == TOPOLOGIES[file.stem]


def test_the_launcher_file_fits_rays_schema():
    schema = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(LAUNCHER, json.loads(schema.read_text()))


def test_the_launcher_asks_for_the_resources_that_its_hosts_offer():
    serve = LAUNCHER["head_start_ray_commands"][-1].replace("router.sh start", "splitflash serve")
    config = config_served_by(serve, {"$HOME/splitflash": ROOT})
    start = LAUNCHER["worker_start_ray_commands"][-1]
    offered = [json.loads(text) for text in re.findall(r"--resources='(.*?)'", start)]
    # An update runs a new worker beside the old one.
    assert offered == [
        {name: 2 * amount for name, amount in role.resources.items()}
        for role in (config.prefill, config.decode)
    ]
    assert config.prefill.replicas == config.decode.replicas == 1
    prefill_host, _ = LAUNCHER["provider"]["worker_ips"]
    assert f" {prefill_host};" in start


def test_the_shell_commands_parse():
    commands = list(ROUTER["args"])
    for key, value in LAUNCHER.items():
        if key.endswith("_commands"):
            commands += value
    for command in commands:
        assert subprocess.call(["bash", "-n", "-c", command]) == 0, command


def test_the_manifest_asks_for_what_its_groups_offer(pod_config):
    groups = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
    assert tuple(groups) == pod_config.roles
    for name, group in groups.items():
        role = pod_config.role(name)
        (resources,) = shlex.split(group["rayStartParams"]["resources"])
        (container,) = group["template"]["spec"]["containers"]
        assert json.loads(resources) == role.resources
        assert group["replicas"] == role.replicas
        assert int(container["resources"]["limits"]["cpu"]) == role.threads


def test_the_readmes_gpu_group_holds_both_roles_in_one_container(pod_config):
    (snippet,) = re.findall(r"```yaml\n(.*?)```", (DEPLOY / "README.md").read_text(), re.DOTALL)
    # The snippet uses the manifest's anchors, so it is read in its place there.
    text = (DEPLOY / "kuberay.yaml").read_text()
    up_to_the_groups = "".join(text.partition("  workerGroupSpecs:\n")[:2])
    *_, cluster = yaml.safe_load_all(up_to_the_groups + textwrap.indent(snippet, "    "))
    (group,) = cluster["spec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    (resources,) = shlex.split(group["rayStartParams"]["resources"])
    assert json.loads(resources) == pod_config.prefill.resources | pod_config.decode.resources

    config = load_config(DEPLOY / "topologies/qwen3-8b-gpu.yaml")
    roles = [config.prefill, config.decode]
    num_ranks = sum(role.replicas * role.tensor_parallel for role in roles)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == num_ranks
    policy = MANIFEST["NetworkPolicy"]["spec"]
    assert selects(policy["podSelector"]["matchLabels"], group["template"])


def test_the_router_pod_has_a_key_a_service_and_time_to_drain(pod_config):
    (key,) = [entry for entry in ROUTER["env"] if entry["name"] == "SPLITFLASH_API_KEY"]
    assert "secretKeyRef" in key["valueFrom"]
    assert ROUTER["ports"] == [{"name": "http", "containerPort": pod_config.port}]
    assert selects(MANIFEST["Service"]["spec"]["selector"], ROUTER_POD)
    assert ROUTER_POD["spec"]["terminationGracePeriodSeconds"] > pod_config.cluster.drain_timeout_s


def test_the_router_pod_has_the_clusters_ray_token():
    (token,) = [entry for entry in ROUTER["env"] if entry["name"] == "RAY_AUTH_TOKEN"]
    cluster_secret = {"name": CLUSTER["authOptions"]["secretName"], "key": "auth_token"}
    assert token["valueFrom"]["secretKeyRef"] == cluster_secret


def test_the_network_policy_opens_only_the_api(pod_config):
    policy = MANIFEST["NetworkPolicy"]["spec"]
    for pod in [*RAY_PODS, ROUTER_POD]:
        assert selects(policy["podSelector"]["matchLabels"], pod)
    assert policy["ingress"] == [
        {"from": [{"podSelector": policy["podSelector"]}]},
        {"ports": [{"protocol": "TCP", "port": pod_config.port}]},
    ]


def test_every_pod_runs_one_image_with_the_pinned_ray():
    assert {pod["spec"]["containers"][0]["image"] for pod in RAY_PODS} == {ROUTER["image"]}
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_image_serves_on_the_port_that_it_exposes():
    (command,) = re.findall(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)
    config = config_served_by(shlex.join(json.loads(command)), {})
    assert config.host == "0.0.0.0"
    assert f"\nEXPOSE {config.port}\n" in DOCKERFILE
