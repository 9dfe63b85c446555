"""A real Prometheus scrapes a real node, on loopback."""

import json
import re
import shutil
import subprocess
import time
from urllib.parse import urlencode, urlsplit

import pytest
from support.nodes import PATIENCE, SMALL, set_flags
from support.shown_homes import ask

pytestmark = [
    pytest.mark.walkthrough,
    pytest.mark.skipif(
        not all(map(shutil.which, ("prometheus", "promtool"))), reason="prometheus or promtool is not on PATH"
    ),
]


def test_prometheus_scrapes_a_node_and_promtool_accepts_its_metrics(nodes, tmp_path):
    node = nodes.start("node", *set_flags(SMALL | {"min_members": 1}), "--rounds", 10**6, "--dashboard", "0")
    status = node.until(lambda status: status.speed and status.stability and status.held_out)
    checked = subprocess.run(
        ["promtool", "check", "metrics"],
        input=ask(status.dashboard + "metrics").text,
        capture_output=True,
        text=True,
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    job = {"job_name": "dgrpo", "static_configs": [{"targets": [urlsplit(status.dashboard).netloc]}]}
    config, log = tmp_path / "prometheus.yml", tmp_path / "prometheus.log"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    with (
        log.open("w") as errors,
        subprocess.Popen(["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=errors) as server,
    ):

        def query(expression):
            """Waits until the expression has one result, and returns its labels and value."""
            deadline = time.monotonic() + PATIENCE
            while server.poll() is None and time.monotonic() < deadline:
                if address := re.search(r'msg="Listening on".* address=(\S+)\s', log.read_text()):
                    reply = ask(f"http://{address[1]}/api/v1/query?{urlencode({'query': expression})}")
                    if reply.status == 200 and (found := json.loads(reply.text)["data"]["result"]):
                        (result,) = found
                        return result["metric"], float(result["value"][1])
                time.sleep(0.2)
            raise AssertionError(f"no result for {expression}\n{log.read_text()}")

        try:
            assert query("up == 1")[0]["job"] == "dgrpo"
            assert query("dgrpo_node_info")[0]["peer"] == status.peer_id
            assert query("dgrpo_last_round")[1] == 10**6
            assert status.round <= query("dgrpo_round")[1] <= node.status().round
            assert query("increase(dgrpo_peer_completions_total[1m]) > 0")[0]["name"] == status.name
            assert query('dgrpo_condition{condition="training"} * on() dgrpo_healthy')[1] == 1
        finally:
            server.terminate()
