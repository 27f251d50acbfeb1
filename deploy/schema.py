"""Prints the chart's `values.schema.json`. The settings' part comes from runtime/settings/."""

import json
from typing import Any

from baton.runtime.settings.commands import SERVICE_SETTINGS
from baton.runtime.settings.options import options_of
from baton.runtime.settings.router import RouterSettings

Json = dict[str, Any]

_SET_BY_CHART = {
    *("config", "model", "served_model_name", "host", "http_port", "rpc_port", "advertise_host"),
    *("nnodes", "node_rank", "master_addr", "router_endpoint", "drain_timeout"),
    *("etcd_endpoints", "discovery_backend", "discovery_dir", "ssl_certfile", "ssl_keyfile"),
    *("cluster_trust", "cluster_ca_file", "cluster_cert_file", "cluster_key_file"),
}

TEXT, BOOLEAN, MAP, LIST = ({"type": kind} for kind in ("string", "boolean", "object", "array"))
NONEMPTY = TEXT | {"minLength": 1}
NONEMPTY_LIST = LIST | {"items": NONEMPTY}
LABELS = MAP | {"additionalProperties": TEXT}
VARIABLES = MAP | {"additionalProperties": {"type": ["string", "number", "boolean"]}}
_AMOUNT = r"[0-9]+(\.[0-9]+)?(m|k|[KMGTP]i?)?"


def record(*required: str, **keys: Json) -> Json:
    """An object with exactly these keys."""
    return MAP | {"properties": keys, "additionalProperties": False, "required": list(required)}


def integer(least: int, most: int = 100_000) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


def one_of(*values: str) -> Json:
    return {"enum": list(values)}


def ref(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


def inlined(schema: Any, definitions: Json) -> Any:
    """Inlines each `$ref`, and drops titles, descriptions and defaults."""
    if isinstance(schema, list):
        return [inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    kept = {
        k: v
        for k, v in schema.items()
        if k not in ("title", "description", "default", "format", "$defs")
    }
    return {key: inlined(value, definitions) for key, value in kept.items()}


def settings_of(command: str) -> Json:
    cls = SERVICE_SETTINGS[command]
    schema = cls.model_json_schema()
    options = [each for each in options_of(cls) if not (each.is_policy or each.is_secret)]
    keys = {
        each.key: schema["properties"][each.key]
        for each in options
        if each.key not in _SET_BY_CHART
    }
    return record(**inlined(keys, schema.get("$defs", {})))


def values_schema() -> Json:
    amounts = {"additionalProperties": {"type": ["string", "number"], "pattern": f"^{_AMOUNT}$"}}
    resources, peers = ref("resources"), LIST | {"items": MAP}
    scheduling: Json = {"nodeSelector": LABELS, "tolerations": peers, "affinity": MAP}
    pool = record(
        replicas=integer(0, 4096),
        nodes=integer(1, 64),
        gpus=integer(0, 64),
        gpuResource=NONEMPTY,
        rdmaResource=TEXT,
        loadTimeoutSeconds=integer(10),
        sharedMemory=TEXT | {"pattern": f"^{_AMOUNT}$"},
        image=TEXT,
        runtimeClassName=TEXT,
        groups=LIST | {"items": integer(0, 2**31 - 1)},
        settings=settings_of("decode-worker"),
        env=VARIABLES,
        resources=resources,
        podAnnotations=LABELS,
        **scheduling,
    )
    own = {key: each for key, each in pool["properties"].items() if key != "nodes"}
    embed = record(**own | {"settings": settings_of("embed-worker")})
    sizes: Json = {key: {"type": "number", "minimum": 0} for key in ("ttftMs", "itlMs")}
    sizes |= {
        "minPrefill": integer(0, 4096),
        "minDecode": integer(1, 4096),
        "maxWorkers": integer(1),
    }
    model = record(
        "name",
        "model",
        name=TEXT | {"pattern": "^[a-z]([a-z0-9-]{0,14}[a-z0-9])?$"},
        model=NONEMPTY,
        servedName=NONEMPTY,
        autoscale=record(**sizes),
        embed=embed,
        **dict.fromkeys(("worker", "prefill", "decode"), ref("pool")),
    )
    service = record(
        type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
        port=integer(1, 65535),
        annotations=LABELS,
    )
    values = record(
        "models",
        **{"global": MAP},  # Helm passes this to a subchart.
        image=record(
            repository=NONEMPTY,
            tag=TEXT,
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets=NONEMPTY_LIST,
        ),
        models=LIST | {"items": model},
        worker=ref("pool"),
        frontend=record(
            replicas=integer(1),
            service=service,
            settings=settings_of("frontend"),
            resources=resources,
            **scheduling,
        ),
        router=record(enabled=BOOLEAN, resources=resources),
        policy=inlined(RouterSettings.model_json_schema(), {}),
        drainSeconds=integer(0),
        env=VARIABLES,
        clusterDomain=NONEMPTY,
        modelVolume=record(
            existingClaim=TEXT,
            size=TEXT | {"pattern": f"^({_AMOUNT})?$"},
            storageClass=TEXT,
            accessMode=one_of("ReadWriteMany", "ReadWriteOnce", "ReadOnlyMany"),
        ),
        secrets=record(existingSecret=TEXT, apiKey=TEXT, hfToken=TEXT),
        etcd=record(endpoints=NONEMPTY_LIST, image=NONEMPTY, resources=resources),
        nats=record(servers=NONEMPTY_LIST, image=NONEMPTY, resources=resources),
        networkPolicy=record(enabled=BOOLEAN, clients=peers, monitors=peers),
        prometheus=record(annotations=BOOLEAN, podMonitor=BOOLEAN, labels=LABELS),
        autoscale=record(
            enabled=BOOLEAN,
            scaler=one_of("none", "hpa", "keda"),
            prometheusUrl=TEXT,
            dryRun=BOOLEAN,
            windowSeconds={"type": "number", "minimum": 0.5, "maximum": 3600},
            scaleDownSeconds=integer(0, 3600),
            resources=resources,
            **sizes,
        ),
    )
    definitions = {"pool": pool, "resources": record(requests=MAP | amounts, limits=MAP | amounts)}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **values,
        "definitions": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(values_schema(), indent=1))
