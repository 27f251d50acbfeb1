"""`baton drain` and `baton role`: the commands that act on one worker."""

import argparse
import json
import time
from typing import get_args

from baton.cli.admin_client import AdminClient
from baton.cli.flags import parse_command
from baton.runtime.cards import KvRole
from baton.runtime.errors import SettingsError, Unavailable
from baton.runtime.http_client import Json
from baton.runtime.settings.commands import AdminClientSettings
from baton.runtime.telemetry.logs import printable

_POLL_S = 0.1


def run_drain(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s WORKER [options]"
    _add_common_arguments(parser)
    parser.add_argument("--no-wait", action="store_true", help="Do not wait for it to exit.")
    settings, args = parse_command(parser, arguments, AdminClientSettings)
    admin = AdminClient(settings)
    worker_id = _find_worker(admin, args.WORKER)["id"]
    worker = admin.send("POST", f"workers/{worker_id}/drain")
    if not args.json:
        _say(f"{worker_id} is draining.")
    if not args.no_wait:
        worker = _wait_until_gone(admin, worker)
    if args.json:
        print(json.dumps(worker, indent=2))
    elif worker["state"] == "gone":
        _say(f"{worker_id} has gone.")


def run_role(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "%(prog)s WORKER ROLE [options]"
    _add_common_arguments(parser)
    roles = get_args(KvRole)
    parser.add_argument("ROLE", choices=roles, metavar="ROLE", help=f"{' or '.join(roles)}.")
    settings, args = parse_command(parser, arguments, AdminClientSettings)
    admin = AdminClient(settings)
    before = _find_worker(admin, args.WORKER)
    worker = admin.send("PUT", f"workers/{before['id']}/role", {"role": args.ROLE})
    if args.json:
        print(json.dumps(worker, indent=2))
    else:
        when = "already" if before["role"] == worker["role"] else "now"
        _say(f"{worker['id']} is {when} a {worker['role']} worker.")


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "WORKER", help="A worker id from `baton status`, or a unique prefix of one."
    )
    parser.add_argument("--json", action="store_true", help="Print the worker as JSON.")


def _find_worker(admin: AdminClient, prefix: str) -> Json:
    workers: list[Json] = admin.get("cluster")["workers"]
    if not workers:
        raise SettingsError(f"the frontend at {admin.url} has no workers; check --url")
    # An empty prefix, as from an unset shell variable, must not match a cluster's only worker.
    found = [worker for worker in workers if prefix and worker["id"].startswith(prefix)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(sorted(f"{each['id']} ({each['role']})" for each in found or workers))
    if found:
        raise SettingsError(f"{prefix!r} could be any of {listed}; give more of the id")
    raise SettingsError(f"there is no worker {prefix!r}; this cluster has {listed}")


def _wait_until_gone(admin: AdminClient, worker: Json) -> Json:
    """No timeout is needed: a worker exits by its --drain-timeout, or becomes unreachable."""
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
