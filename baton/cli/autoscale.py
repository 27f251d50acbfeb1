"""`baton autoscale`: polls a frontend, switches worker roles and exports the wanted sizes."""

import argparse
import logging
import secrets
import signal
import sys
import time
from contextlib import closing
from typing import NoReturn

from prometheus_client import CollectorRegistry, start_http_server

from baton.cli.admin_client import AdminClient
from baton.cli.flags import SETTINGS_EPILOG, parse_command
from baton.planner.autoscale.autoscaler import POLLS_PER_WINDOW
from baton.planner.autoscale.controller import LEASE_S, AutoscaleController
from baton.runtime.errors import BatonError, Unavailable
from baton.runtime.host.network import join_address, listen
from baton.runtime.settings.commands import AutoscaleSettings
from baton.runtime.telemetry.logs import configure_logging
from baton.runtime.timing import now_ms

log = logging.getLogger(__name__)


def run_autoscale(parser: argparse.ArgumentParser, arguments: list[str]) -> NoReturn:
    parser.usage, parser.epilog = "%(prog)s [options]", SETTINGS_EPILOG
    settings, _ = parse_command(parser, arguments, AutoscaleSettings)
    configure_logging("autoscale", settings.log_level, settings.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listen(settings.host, settings.metrics_port, "--metrics-port").close()
    admin, name = AdminClient(settings), f"a-{secrets.token_hex(5)}"
    controller = AutoscaleController(admin, settings, name)
    (registry := CollectorRegistry()).register(controller)
    server, _ = start_http_server(settings.metrics_port, settings.host, registry)
    address = join_address(settings.host, server.server_port)
    log.info("%s watches %s; its metrics are at http://%s/metrics", name, admin.url, address)
    with closing(controller):
        _poll_forever(controller, min(settings.autoscale_window / POLLS_PER_WINDOW, LEASE_S / 3))


def _poll_forever(controller: AutoscaleController, interval_s: float) -> NoReturn:
    """A wrong key or URL is fatal at start-up. After the first success, errors are only logged."""
    has_succeeded, last_logged = False, None
    while True:
        try:
            controller.poll(now_ms())
            has_succeeded, last_logged = True, None
        except BatonError as error:
            if not (has_succeeded or isinstance(error, Unavailable)):
                raise
            if str(error) != last_logged:
                last_logged = str(error)
                log.warning("making no changes, because %s", error)
        time.sleep(interval_s)
