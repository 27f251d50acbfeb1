"""Everything that a program can depend on, a line for each fact.

Run as a module, it adds what is new to the list of what has been released.
"""

import argparse
import asyncio
import dataclasses
import inspect
import io
import json
import re
import subprocess
import tempfile
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import yaml
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.cli.main import COMMANDS, Parser
from baton.frontend.text.output.deltas import Call
from baton.outputs import Logprob
from baton.planner.autoscale.autoscaler import AutoscaleConfig, Decision
from baton.planner.autoscale.controller import AutoscaleController
from baton.runtime.settings.commands import LLMSettings
from baton.runtime.settings.kv_cache import KvEventsConfig
from baton.runtime.settings.options import OPTIONS, options_of
from support import models
from support.engines import complete, random_prompt, running_cluster
from support.processes import BATON

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released/surface.txt"
TRACE = ROOT / "tests/released/stored/trace.v1.jsonl"
PROGRAMS = "baton", "baton.probe", "baton.with_secret"
# Other defaults are tuning, and may change.
FIXED_DEFAULTS = "host", "port", "model", "prefill", "decode", "router.mode", "discovery_backend"
NAMED_LABELS = "state", "kind", "outcome", "cause", "role"
# Whether these are null or have keys depends on timing.
UNSTEADY = re.compile(r"json .*(activity.*_ms|bench .*itl_ms)\.")


def parser_of(command):
    """With all of its arguments."""
    parser = Parser(f"baton {command}")
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        resolve_name(COMMANDS[command].function)(parser, ["--help"])
    return parser


def commands():
    yield from (f"program {name}" for name in PROGRAMS if find_spec(name))
    for command in COMMANDS:
        yield f"command {command}"
        actions = parser_of(command)._actions
        positional = [action.dest.upper() for action in actions if not action.option_strings]
        yield from (f"command {command} {name} at {n}" for n, name in enumerate(positional))
        for action in actions:
            for name in action.option_strings or [action.dest.upper()]:
                if not isinstance(action, argparse._HelpAction):
                    yield f"command {command} {name}"
                yield from (f"command {command} {name} {each}" for each in action.choices or ())


def settings():
    yield from (f"key kv_events_config {name}" for name in KvEventsConfig.model_fields)
    for key, option in OPTIONS.items():
        yield f"variable {option.variable}"
        if key != "config":  # A file cannot name another.
            yield f"key {key}"
            yield from (f"key {key} {choice}" for choice in option.choices)
        if key in FIXED_DEFAULTS:
            yield f"key {key} = {option.field.default!r}"


def python():
    for cls in *(getattr(baton, name) for name in baton.__all__), Logprob, Call:
        own = {name: each for name, each in vars(cls).items() if inspect.isfunction(each)}
        yield f"python {cls.__name__}"
        if dataclasses.is_dataclass(cls):
            yield from (f"python {cls.__name__}.{f.name}" for f in dataclasses.fields(cls))
        if cls.__name__.endswith("Output") or cls in (Logprob, Call):  # Users only read these.
            own.pop("__init__", None)
        for name, method in own.items():
            if name in ("__init__", "__enter__", "__exit__") or not name.startswith("_"):
                yield from _signature(f"python {cls.__name__}.{name}", method)
    yield from (f"python LLM.__init__ {option.key}" for option in options_of(LLMSettings))


def _signature(prefix, method):
    yield prefix
    for place, each in enumerate(list(inspect.signature(method).parameters.values())[1:]):
        yield f"{prefix} {each.name}"
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            yield f"{prefix} {each.name} at {place}"
        if each.default is not each.empty:
            yield f"{prefix} {each.name} = {each.default!r}"


def chart():
    values = yaml.safe_load((ROOT / "deploy/baton/values.yaml").read_text())
    yield from (f"chart {key}" for key in _keys(values))


def report(command, *arguments):
    output = subprocess.check_output([BATON, command, *arguments, "--json"])
    return [f"json {command} {key}" for key in _keys(json.loads(output))]


async def live(model, folder):
    """What only a running cluster shows."""
    always = {"disaggregation": "always"}
    async with running_cluster(model, folder, "prefill", "decode", router=always) as (http, *_):
        answers = {"/admin/requests/{id}": (await complete(http, random_prompt(50)))[1]}
        answers["/admin/route"] = (await http.post("/admin/route", json={"prompt": "a"})).json()
        for path in (
            "/admin/cluster",
            "/admin/router",
            "/admin/requests",
            "/admin/activity",
            "/health",
        ):
            answers[path] = (await http.get(path)).json()
        families = list(text_string_to_metric_families((await http.get("/metrics")).text))
        lines = list(_routes((await http.get("/openapi.json")).json()))
        for path in "/", "/docs", "/openapi.json":
            lines += [f"route GET {path}"] * (await http.get(path)).is_success
        url, worker = f"--url={http.base_url}", answers["/admin/requests/{id}"]["prefill_worker"]
        lease = await http.put(f"/admin/workers/{worker}/lease", json={"holder": "a", "seconds": 0})
        answers["/admin/workers/{id}/lease"] = lease.json()
        load = "--requests=1", "--input-length=8", "--output-length=2"
        for command in ("status",), ("bench", *load), ("role", worker, "decode"):
            lines += await asyncio.to_thread(report, *command, url)
    wanted = {"model": Decision("", wanted={"decode": 1})}
    families += AutoscaleController(None, AutoscaleConfig(), "name", decisions=wanted).collect()
    lines += (f"json {path} {key}" for path, answer in answers.items() for key in _keys(answer))
    return [*lines, *_metrics(families)]


def _routes(schema):
    def fields(node, seen=()):
        if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
            yield from fields(schema["components"]["schemas"][name], (*seen, name))
        for each in filter(
            None, [*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("items")]
        ):
            yield from fields(each, seen)
        for name, each in node.get("properties", {}).items():
            yield name
            yield from (f"{name}.{inner}" for inner in fields(each, seen))

    def body(part):
        return fields(part.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", ()))
            yield from (f"{route} takes {name}" for name in body(operation.get("requestBody", {})))
            success = operation["responses"].get("200", {})
            yield from (f"{route} gives {name}" for name in body(success))


def _metrics(families):
    for family in families:
        if family.name.startswith("baton_") and not family.name.endswith("_created"):
            name = family.name + "_total" * (family.type == "counter")
            yield f"metric {name} is a {family.type}"
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield from (f"metric {name} by {label}" for label in labels)
            for label, value in (pair for each in family.samples for pair in each.labels.items()):
                if label in NAMED_LABELS:
                    yield f"metric {name} by {label} {value}"


def _keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            yield from _keys(each, f"{prefix}{key}.")


async def surface(model, folder):
    parts = (
        commands(),
        settings(),
        python(),
        chart(),
        report("replay", TRACE),
        await live(model, folder),
    )
    return {line for part in parts for line in part if not UNSTEADY.match(line)}


def released():
    return set(RELEASED.read_text().splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        models.save_tiny(Path(name, "tiny"))
        lines = released() | asyncio.run(surface(Path(name, "tiny"), Path(name)))
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(lines)))
