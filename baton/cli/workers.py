"""`baton drain` and `baton role`."""

import argparse
import json
import time
from typing import get_args

from baton.cli.admin_client import AdminClient, Json, open_admin
from baton.cli.flags import parse_command
from baton.runtime.cards import KvRole
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.settings.commands import AdminClientSettings
from baton.runtime.telemetry.logs import printable

_POLL_S = 0.1


def run_drain(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s WORKER [options]"
    _add_shared(parser)
    parser.add_argument("--no-wait", action="store_true", help="Return once it has begun.")
    settings, args = parse_command(parser, arguments, AdminClientSettings)
    with open_admin(settings) as admin:
        name = _find(admin, args.WORKER)["id"]
        worker = admin.send("POST", f"workers/{name}/drain")
        if not args.json:
            _say(f"{name} is draining.")
        if not args.no_wait:
            worker = _await_end(admin, worker)
    if args.json:
        print(json.dumps(worker, indent=2))
    elif worker["state"] == "gone":
        _say(f"{name} has gone.")


def run_role(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s WORKER ROLE [options]"
    _add_shared(parser)
    roles = get_args(KvRole)
    parser.add_argument("ROLE", choices=roles, metavar="ROLE", help=f"{' or '.join(roles)}.")
    settings, args = parse_command(parser, arguments, AdminClientSettings)
    with open_admin(settings) as admin:
        before = _find(admin, args.WORKER)
        worker = admin.send("PUT", f"workers/{before['id']}/role", {"role": args.ROLE})
    if args.json:
        print(json.dumps(worker, indent=2))
    else:
        when = "already" if before["role"] == worker["role"] else "now"
        _say(f"{worker['id']} is {when} a {worker['role']} worker.")


def _add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("WORKER", help="Its id as `baton status` shows it, or the start of that.")
    parser.add_argument("--json", action="store_true", help="Print the worker as JSON.")


def _find(admin: AdminClient, prefix: str) -> Json:
    workers: list[Json] = admin.get("cluster")["workers"]
    if not workers:
        raise SettingsError(f"the frontend at {admin.url} has no workers; check --url")
    # An empty one, as from an unset variable, must not match a cluster's only worker.
    found = [worker for worker in workers if prefix and worker["id"].startswith(prefix)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(sorted(f"{each['id']} ({each['role']})" for each in found or workers))
    if found:
        raise SettingsError(f"{prefix!r} could be any of {listed}; give more of the id")
    raise SettingsError(f"there is no worker {prefix!r}; this cluster has {listed}")


def _await_end(admin: AdminClient, worker: Json) -> Json:
    """The worker's own --drain-timeout bounds this. One that freezes turns unreachable."""
    while worker["state"] != "gone":
        if worker["state"] == "unreachable":
            raise Unavailable(
                f"{worker['id']} no longer answers, but is still registered; "
                "check that its process has ended"
            )
        time.sleep(_POLL_S)
        listed = (each for each in admin.get("cluster")["workers"] if each["id"] == worker["id"])
        worker = next(listed, worker | {"state": "gone"})
    return worker


def _say(line: str) -> None:
    print(printable(line), flush=True)
