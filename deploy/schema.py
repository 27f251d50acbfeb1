"""Prints the chart's `values.schema.json`. Settings and the policy come from Baton's own model."""

import json
from typing import Any

from baton.runtime.settings.commands import SERVICE_SETTINGS
from baton.runtime.settings.options import options_of
from baton.runtime.settings.router import RouterSettings

Json = dict[str, Any]

# The chart sets these itself.
_TAKEN = {"config", "model", "served_model_name", "host", "http_port", "rpc_port", "advertise_host"}
_TAKEN |= {"nnodes", "node_rank", "master_addr", "router_endpoint", "drain_timeout"}
_TAKEN |= {"etcd_endpoints", "discovery_backend", "discovery_dir", "ssl_certfile", "ssl_keyfile"}
_TAKEN |= {"cluster_trust", "cluster_ca_file", "cluster_cert_file", "cluster_key_file"}

TEXT, FLAG, MAP, LIST = ({"type": kind} for kind in ("string", "boolean", "object", "array"))
WORD = TEXT | {"minLength": 1}
WORDS = LIST | {"items": WORD}
LABELS = MAP | {"additionalProperties": TEXT}
VARIABLES = MAP | {"additionalProperties": {"type": ["string", "number", "boolean"]}}
_AMOUNT = r"[0-9]+(\.[0-9]+)?(m|k|[KMGTP]i?)?"


def table(*required: str, **keys: Json) -> Json:
    return MAP | {"properties": keys, "additionalProperties": False, "required": list(required)}


def whole(least: int, most: int = 100_000) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


def one_of(*values: str) -> Json:
    return {"enum": list(values)}


def defined(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


def plain(schema: Any, definitions: Json) -> Any:
    """With references written out, and without what only describes."""
    if isinstance(schema, list):
        return [plain(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return plain(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    kept = {
        k: v
        for k, v in schema.items()
        if k not in ("title", "description", "default", "format", "$defs")
    }
    return {key: plain(value, definitions) for key, value in kept.items()}


def settings_of(command: str) -> Json:
    cls = SERVICE_SETTINGS[command]
    schema = cls.model_json_schema()
    options = [each for each in options_of(cls) if not (each.is_policy or each.is_secret)]
    keys = {each.key: schema["properties"][each.key] for each in options if each.key not in _TAKEN}
    return table(**plain(keys, schema.get("$defs", {})))


def values_schema() -> Json:
    amounts = {"additionalProperties": {"type": ["string", "number"], "pattern": f"^{_AMOUNT}$"}}
    resources, peers = defined("resources"), LIST | {"items": MAP}
    placing: Json = {"nodeSelector": LABELS, "tolerations": peers, "affinity": MAP}
    pool = table(
        replicas=whole(0, 4096),
        nodes=whole(1, 64),
        gpus=whole(0, 64),
        gpuResource=WORD,
        rdmaResource=TEXT,
        loadTimeoutSeconds=whole(10),
        sharedMemory=TEXT | {"pattern": f"^{_AMOUNT}$"},
        image=TEXT,
        runtimeClassName=TEXT,
        groups=LIST | {"items": whole(0, 2**31 - 1)},
        settings=settings_of("decode-worker"),
        env=VARIABLES,
        resources=resources,
        podAnnotations=LABELS,
        **placing,
    )
    own = {key: each for key, each in pool["properties"].items() if key != "nodes"}
    embed = table(**own | {"settings": settings_of("embed-worker")})
    sizes: Json = {key: {"type": "number", "minimum": 0} for key in ("ttftMs", "itlMs")}
    sizes |= {"minPrefill": whole(0, 4096), "minDecode": whole(1, 4096), "maxWorkers": whole(1)}
    model = table(
        "name",
        "model",
        name=TEXT | {"pattern": "^[a-z]([a-z0-9-]{0,14}[a-z0-9])?$"},
        model=WORD,
        servedName=WORD,
        autoscale=table(**sizes),
        embed=embed,
        **dict.fromkeys(("worker", "prefill", "decode"), defined("pool")),
    )
    service = table(
        type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
        port=whole(1, 65535),
        annotations=LABELS,
    )
    values = table(
        "models",
        **{"global": MAP},  # Helm gives it to a chart within another.
        image=table(
            repository=WORD,
            tag=TEXT,
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets=WORDS,
        ),
        models=LIST | {"items": model},
        worker=defined("pool"),
        frontend=table(
            replicas=whole(1),
            service=service,
            settings=settings_of("frontend"),
            resources=resources,
            **placing,
        ),
        router=table(enabled=FLAG, resources=resources),
        policy=plain(RouterSettings.model_json_schema(), {}),
        drainSeconds=whole(0),
        env=VARIABLES,
        clusterDomain=WORD,
        modelVolume=table(
            existingClaim=TEXT,
            size=TEXT | {"pattern": f"^({_AMOUNT})?$"},
            storageClass=TEXT,
            accessMode=one_of("ReadWriteMany", "ReadWriteOnce", "ReadOnlyMany"),
        ),
        secrets=table(existingSecret=TEXT, apiKey=TEXT, hfToken=TEXT),
        etcd=table(endpoints=WORDS, image=WORD, resources=resources),
        nats=table(servers=WORDS, image=WORD, resources=resources),
        networkPolicy=table(enabled=FLAG, clients=peers, monitors=peers),
        prometheus=table(annotations=FLAG, podMonitor=FLAG, labels=LABELS),
        autoscale=table(
            enabled=FLAG,
            scaler=one_of("none", "hpa", "keda"),
            prometheusUrl=TEXT,
            dryRun=FLAG,
            windowSeconds={"type": "number", "minimum": 0.5, "maximum": 3600},
            scaleDownSeconds=whole(0, 3600),
            resources=resources,
            **sizes,
        ),
    )
    definitions = {"pool": pool, "resources": table(requests=MAP | amounts, limits=MAP | amounts)}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **values,
        "definitions": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(values_schema(), indent=1))
