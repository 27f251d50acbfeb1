"""Everything that a program can depend on, a line for each fact.

Run as a module, it adds what is new to the list of what has been released.
"""

import argparse
import asyncio
import dataclasses
import inspect
import io
import json
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from pkgutil import resolve_name

import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.cli import COMMANDS, Parser
from baton.frontend.text.pieces import Call
from baton.llm_outputs import Logprob
from baton.planner.autoscaler import Decision, Rules
from baton.planner.steering import Steering
from baton.protos import router_pb2, worker_pb2
from baton.runtime.config import OPTIONS, options_of
from support import models
from support.engines import complete, random_prompt, running_cluster

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released/surface.txt"
TRACE = ROOT / "tests/released/stored/trace.v1.jsonl"


def parser_of(command):
    """With all of its arguments."""
    parser = Parser(f"baton {command}")
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        resolve_name(COMMANDS[command].function)(parser, ["--help"])
    return parser


def commands():
    for command in COMMANDS:
        yield f"command {command}"
        for action in parser_of(command)._actions:
            for name in action.option_strings or [action.dest.upper()]:
                if not isinstance(action, argparse._HelpAction):
                    yield f"command {command} {name}"
                yield from (f"command {command} {name} {each}" for each in action.choices or ())


def settings():
    for key, option in OPTIONS.items():
        yield f"variable {option.variable}"
        yield f"key {key}"
        yield from (f"key {key} {choice}" for choice in option.choices)


def python():
    for cls in *(getattr(baton, name) for name in baton.__all__), Logprob, Call:
        own = {name: each for name, each in vars(cls).items() if inspect.isfunction(each)}
        yield f"python {cls.__name__}"
        if dataclasses.is_dataclass(cls):
            yield from (f"python {cls.__name__}.{f.name}" for f in dataclasses.fields(cls))
        for name, method in own.items():
            if name in ("__init__", "__enter__") or not name.startswith("_"):
                yield from _signature(f"python {cls.__name__}.{name}", method)
    yield from (f"python LLM.__init__ {option.key}" for option in options_of("LLM"))


def _signature(prefix, method):
    yield prefix
    for place, each in enumerate(list(inspect.signature(method).parameters.values())[1:]):
        yield f"{prefix} {each.name}"
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            yield f"{prefix} {each.name} at {place}"
        if each.default is not each.empty:
            yield f"{prefix} {each.name} = {each.default!r}"


def protos():
    for file in worker_pb2.DESCRIPTOR, router_pb2.DESCRIPTOR:
        for service in file.services_by_name.values():
            for method in service.methods:
                given = "stream " * method.client_streaming + method.input_type.name
                taken = "stream " * method.server_streaming + method.output_type.name
                yield f"rpc {method.full_name} {given} -> {taken}"
        for message in file.message_types_by_name.values():
            yield from _message(message)


def _message(message):
    for field in message.fields:
        named = field.message_type or field.enum_type
        kind = named.name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
        yield f"proto {field.full_name} = {field.number} {'repeated ' * field.is_repeated}{kind}"
    for nested in message.nested_types:
        yield from _message(nested)


def chart():
    values = yaml.safe_load((ROOT / "deploy/baton/values.yaml").read_text())
    yield from (f"chart {key}" for key in _keys(values))


def replay():
    with redirect_stdout(io.StringIO()) as output:
        resolve_name(COMMANDS["replay"].function)(Parser("baton replay"), [str(TRACE), "--json"])
    yield from (f"json replay {key}" for key in _keys(json.loads(output.getvalue())))


async def live(model, folder):
    """What only a running cluster shows."""
    always = {"disaggregation": "always"}
    async with running_cluster(model, folder, "prefill", "decode", router=always) as (http, *_):
        answers = {"/admin/requests/{id}": (await complete(http, random_prompt(50)))[1]}
        answers["/admin/route"] = (await http.post("/admin/route", json={"prompt": "a"})).json()
        for path in "/admin/cluster", "/admin/router", "/health":
            answers[path] = (await http.get(path)).json()
        families = list(text_string_to_metric_families((await http.get("/metrics")).text))
        lines = list(_routes((await http.get("/openapi.json")).json()))
        for path in "/", "/docs", "/openapi.json":
            lines += [f"route GET {path}"] * (await http.get(path)).is_success
    wanted = {"model": Decision("", wanted={"decode": 1})}
    families += Steering(None, Rules(), "name", decisions=wanted).collect()
    lines += (f"json {path} {key}" for path, answer in answers.items() for key in _keys(answer))
    return [*lines, *_metrics(families)]


def _routes(schema):
    def fields(node, seen=()):
        if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
            yield from fields(schema["components"]["schemas"][name], (*seen, name))
        for each in *node.get("anyOf", ()), *node.get("oneOf", ()):
            yield from fields(each, seen)
        for name in node.get("properties", ()):
            yield name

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


def _keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            yield from _keys(each, f"{prefix}{key}.")


async def surface(model, folder):
    parts = commands(), settings(), python(), protos(), chart(), replay(), await live(model, folder)
    return {line for part in parts for line in part}


def released():
    return set(RELEASED.read_text().splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        models.save_tiny(Path(name, "tiny"))
        lines = released() | asyncio.run(surface(Path(name, "tiny"), Path(name)))
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(lines)))
