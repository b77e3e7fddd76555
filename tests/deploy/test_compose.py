"""The compose files and manifests, against the server and against each other."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import typer
import yaml

from longreach_cli.commands import app
from support.deployment import ROOT, SERVICES, free_port, needs
from support.serving import serving

EXAMPLE = dict(re.findall(r"^#(\w+)=(.*)$", (ROOT / ".env.example").read_text(), re.MULTILINE))


def read(path):
    return next(yaml.safe_load_all((ROOT / path).read_text()))


def compose_services(folder, settings, *arguments):
    """What Compose makes of a copy of the shipped files, with these lines in .env."""
    for path in ROOT.glob("docker-compose*.yml"):
        if "override" not in path.name:
            shutil.copy(path, folder)
    (folder / "deploy").symlink_to(ROOT / "deploy")
    (folder / ".env").write_text("\n".join(settings))
    command = ["docker-compose", *arguments, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=folder))["services"]


@pytest.mark.slow
@needs("docker-compose")
@pytest.mark.parametrize("profile", [[], ["--profile", "replicas"]])
@pytest.mark.parametrize("gpu", [[], ["HARDWARE=gpu"]])
def test_every_profile_is_valid_pinned_and_on_loopback(tmp_path, gpu, profile):
    services = compose_services(tmp_path, ["LONGREACH_PORT=8123", "LONGREACH_KV_MEMORY=1GiB", *gpu], *profile)
    assert len(services) == 3 + len(profile)
    assert services["server"]["ports"][0]["published"] == "8123"
    assert services["server"]["environment"]["LONGREACH_KV_MEMORY"] == "1GiB"
    assert services["server"]["build"]["target"] == ("gpu" if gpu else "cpu")
    for service in services.values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(
            (ROOT / each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind"
        )


@pytest.mark.slow
@needs("docker-compose")
@pytest.mark.parametrize(
    "files", [[], [f"--file=docker-compose{part}.yml" for part in ("", ".gpu", ".override")]]
)
def test_gpu_servers_take_the_override_file_and_have_room_for_several_ranks(tmp_path, files):
    (tmp_path / "docker-compose.override.yml").write_text("services: {server: {volumes: [./mine:/model]}}")
    settings = ["SERVER_GPU=0,1", "REPLICA_GPU=2,3", "" if files else "HARDWARE=gpu"]
    services = compose_services(tmp_path, settings, *files, "--profile", "replicas")
    assert "/model" in [volume["target"] for volume in services["server"]["volumes"]]
    for service, gpus in (services["server"], "0,1"), (services["replica"], "2,3"):
        (reserved,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert service["build"]["target"] == "gpu" and reserved["count"] == -1  # all
        assert service["environment"]["LONGREACH_DEVICE"] == "cuda"
        assert service["environment"]["CUDA_VISIBLE_DEVICES"] == gpus
        assert int(service["shm_size"]) >= 2**30


def test_every_flag_can_be_set_in_the_env_file():
    flags = {flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}
    on_cpu = read("docker-compose.cpu.yml")["services"]
    passed = {*SERVICES["server"]["environment"], *on_cpu["server"]["environment"]}
    assert flags ^ passed == {"LONGREACH_HOST", "LONGREACH_PORT", "HF_TOKEN"}
    files = "".join(path.read_text() for path in ROOT.glob("docker-compose*.yml"))
    assert set(EXAMPLE) == passed | set(re.findall(r"\$\{(\w+)", files))


@pytest.mark.slow
def test_the_example_settings_serve_and_the_health_check_tells(tiny, tmp_path):
    def healthy(port):
        _, _, *arguments = SERVICES["server"]["healthcheck"]["test"]
        command = [sys.executable, *(word.replace("8000", str(port)) for word in arguments)]
        return subprocess.run(command, capture_output=True).returncode == 0

    with serving(tiny, "--kv-memory", "16MiB", "--cache-dir", tmp_path, env=os.environ | EXAMPLE) as server:
        assert server.complete("the").json()["context"]["limit"] == int(EXAMPLE["LONGREACH_MAX_CONTEXT"])
        assert healthy(server.url.rpartition(":")[2]) and not healthy(free_port())


def test_the_files_name_each_other_rightly():
    prometheus = read("deploy/prometheus/prometheus.yml")
    (job,) = prometheus["scrape_configs"]
    (source,) = read("deploy/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    scraped = {job["static_configs"][0]["targets"][0], "{names[0]}:{port}".format(**job["dns_sd_configs"][0])}
    assert scraped == {f"{name}:8000" for name, service in SERVICES.items() if "healthcheck" in service}
    assert source["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]
    assert {
        panel["datasource"]["uid"] for panel in read("deploy/grafana/dashboards/longreach.json")["panels"]
    } == {source["uid"]}
    picked = read("deploy/kubernetes/llm-d.values.yaml")["router"]["modelServers"]["matchLabels"]
    assert picked == read("deploy/kubernetes/server.yaml")["spec"]["template"]["metadata"]["labels"]
