"""The rendered containers' own commands, variables and probes, each on a host of its own."""

import base64
import tempfile
from pathlib import Path

import pytest

from support import models
from support.kubernetes import Pod, render, write_config_map
from support.namespaces import Network, require_namespaces
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

VALUES = {
    "models": [
        {
            "name": "tiny",
            "model": "/models/tiny",
            "worker": {"settings": {"threads": 1}},
            "prefill": {"nodes": 2, "settings": {"pipeline_parallel_size": 2}},
        }
    ],
    "frontend": {"replicas": 1},
    "policy": {"disaggregation": "always"},
    "modelVolume": {"existingClaim": "models"},
    "secrets": {"apiKey": "key"},
    "autoscale": {"enabled": True, "scaler": "none", "windowSeconds": 1},
}


def test_the_pods_serve_a_chat_and_take_up_a_new_policy(tiny_model, tmp_path):
    require_namespaces()
    objects = render(VALUES)
    models.copy(tiny_model, tmp_path / "models/tiny")
    owners = [each for (kind, _), each in objects.items() if kind in ("Deployment", "StatefulSet")]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Network(Path(folder)) as network:
        made = (
            Pod(network, objects, o, n, tmp_path)
            for o in owners
            for n in range(o["spec"]["replicas"])
        )
        pods = {pod.name.removeprefix("baton-"): pod for pod in made}
        # Without these two, the others would end, for the kubelet to start again.
        first = [pods["etcd-0"], pods["nats-0"]]
        for wave in first, [pod for pod in pods.values() if pod not in first]:
            for pod in wave:
                pod.start(tmp_path / f"{pod.name}.log")
            for pod in wave:
                pod.await_probes()

        http, secret = pods["frontend-0"].client(8000), objects["Secret", "baton"]["data"]
        admin = {"authorization": f"Bearer {base64.b64decode(secret['admin-key']).decode()}"}
        body = {"messages": [{"role": "user", "content": "the baton " * 30}], "max_tokens": 4}
        assert http.post("/v1/chat/completions", json=body).status_code == 401

        def is_disaggregated():
            salted = body | {"cache_salt": str(http.get("/live").headers["x-request-id"])}
            reply = http.post(
                "/v1/chat/completions", json=salted, headers={"authorization": "Bearer key"}
            )
            assert reply.json()["choices"][0]["finish_reason"], reply.text
            record = http.get(f"/admin/requests/{reply.json()['id']}", headers=admin).json()
            return record["tokens"]["transferred"]

        wait_for(is_disaggregated)
        metrics = pods["tiny-autoscale-0"].client(8001)
        wait_for(
            lambda: (
                'baton_autoscale_wanted_workers{model="/models/tiny"'
                in metrics.get("/metrics").text
            )
        )

        changed = render(VALUES | {"policy": {"mode": "kv"}})["ConfigMap", "baton-policy"]
        write_config_map(tmp_path / "baton-policy", changed["data"])
        wait_for(lambda: http.get("/admin/router", headers=admin).json().get("mode") == "kv")
