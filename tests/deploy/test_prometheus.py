"""A real Prometheus, on the shipped configuration, scraping a real server."""

import json
import math
import shutil
import subprocess

import pytest
import yaml

from support.deployment import ROOT, free_port, needs, running
from support.models import LIMIT, WINDOW, token_ids, words
from support.serving import eventually, serving

pytestmark = [needs("prometheus"), pytest.mark.slow]
SHIPPED = ROOT / "deploy/prometheus"
PANELS = json.loads((ROOT / "deploy/grafana/dashboards/longreach.json").read_text())["panels"]


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True, cwd=SHIPPED)
    return done.returncode, done.stdout + done.stderr


def query(prometheus, expression):
    expression = expression.replace("$__rate_interval", "5m").replace("$__range", "5m")
    reply = prometheus.get("/api/v1/query", params={"query": expression}).raise_for_status().json()
    return [float(series["value"][1]) for series in reply["data"]["result"]]


def series_of(text):
    return {line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")}


def send_traffic(server):
    """Returns each reply's usage."""
    document, flood = token_ids(200), [token_ids(WINDOW - 10, seed) for seed in range(1, 8)]
    replies = [
        server.complete(document),
        server.complete(document, n=3),
        server.complete(document + token_ids(100, 9)),  # in the next tier
        server.complete(document, echo=True, logprobs=1),
        *(server.complete(prompt, max_tokens=1) for prompt in flood),
        server.complete(flood[0], max_tokens=1),  # evicted by now
        server.complete(token_ids(WINDOW - 2, 10), max_tokens=8, ignore_eos=True),  # crosses the tier's edge
        server.complete(words(2 * LIMIT), n=2),
    ]
    assert [server.complete(token_ids(LIMIT)).status_code, server.complete([]).status_code] == [400, 400]
    assert server.complete("a", model="other").status_code == server.http.get("/nowhere").status_code == 404
    return [reply.json()["usage"] for reply in replies]


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    with serving(tiny, "--max-context", str(LIMIT), "--kv-memory", "640KiB") as server:
        # Only where the target lies, and how often it is read, differ from what is shipped.
        config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
        (job,) = config["scrape_configs"]
        job["static_configs"][0]["targets"], job["dns_sd_configs"] = [server.url.removeprefix("http://")], []
        config["global"]["scrape_interval"] = "1s"
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(SHIPPED / "alerts.yml", folder)
        command = [
            *("prometheus", f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"),
            *(f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"),
        ]
        at_start = server.http.get("/metrics").text
        with running(
            command, port, lambda to: to.get("/-/ready").is_success and query(to, "up == 1")
        ) as prometheus:
            usages = send_traffic(server)
            last = 'longreach_refused_requests_total{reason="unknown_model"} == 1'
            eventually(lambda: query(prometheus, last), pause=0.1)
            yield server, prometheus, usages, at_start


def test_every_dashboard_query_returns_data(watched):
    for panel in PANELS:
        for target in panel["targets"]:
            values = query(watched[1], target["expr"])
            assert values and all(map(math.isfinite, values)), panel["title"]


def test_the_dashboard_leads_with_the_hit_rate_that_replies_report(watched):
    _, prometheus, usages, _ = watched
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    in_tokens, in_requests, saved, _ = (
        query(prometheus, panel["targets"][0]["expr"])[0] for panel in PANELS[:4]
    )
    assert in_tokens == pytest.approx(cached / sum(usage["prompt_tokens"] for usage in usages))
    assert in_requests == pytest.approx(1 / len(usages))
    assert cached > 0 and saved > 0


def test_each_miss_and_refusal_is_counted_under_its_cause(watched):
    server, prometheus, usages, _ = watched
    missed = {
        cause: server.metric("longreach_cache_missed_tokens_total", cause=cause)
        for cause in ("tier", "scoring", "evicted")
    }
    assert missed == {"tier": 192, "scoring": 200, "evicted": 192}
    accounted = "sum(longreach_cache_missed_tokens_total) + sum(longreach_cache_hit_tokens_total)"
    assert query(prometheus, accounted) == [sum(usage["prompt_tokens"] for usage in usages)]
    assert query(prometheus, "longreach_refused_requests_total > 0") == [1, 1, 1]
    assert server.metric("longreach_refused_requests_total", reason="context_length") == 1
    assert [server.metric("longreach_tier_requests_total", tier=tier) for tier in "124"] == [
        len(usages) - 2,
        1,
        1,
    ]
    assert server.metric("longreach_tier_recomputes_total") == 1
    assert server.metric("longreach_truncated_requests_total") == 1
    assert server.metric("longreach_first_token_seconds_count", result="hit") == 1
    assert (
        server.metric("longreach_evicted_pages_total")
        == server.metric("longreach_eviction_age_seconds_count")
        > 0
    )
    assert server.metric("longreach_kv_pages", state="cached") > 10
    assert query(prometheus, "sum(longreach_kv_pages)") == [20]


def test_every_series_exists_from_start_up_and_passes_the_linter(watched):
    text = watched[0].http.get("/metrics").text
    assert series_of(text) == series_of(watched[3])
    complaints = promtool("check", "metrics", text=text)[1].splitlines()
    assert {line.partition(" ")[2] for line in complaints} == {"metric names should not contain ':'"}
    assert all(line.startswith("vllm:") for line in complaints)


def test_every_alert_reads_series_that_exist(watched):
    for rule in yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]:
        measure = rule["expr"].rpartition(" unless " if " unless " in rule["expr"] else " > ")[0]
        assert query(watched[1], measure), rule["alert"]


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_configuration_and_the_alerts_fire_as_meant(command):
    status, output = promtool(*command.split())
    assert status == 0, output
