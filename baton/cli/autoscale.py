"""`baton autoscale`."""

import argparse
import logging
import secrets
import signal
import sys
import time
from contextlib import closing
from typing import NoReturn

from prometheus_client import CollectorRegistry, start_http_server

from baton.cli.admin_client import open_admin
from baton.cli.flags import SETTINGS_EPILOG, parse_command
from baton.planner.autoscale.autoscaler import POLLS_PER_WINDOW, AutoscaleConfig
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
    with open_admin(settings) as admin:
        name, rules = f"a-{secrets.token_hex(5)}", AutoscaleConfig.of(settings)
        own = settings.autoscale_model, settings.dry_run, settings.pool_label or ""
        steering = AutoscaleController(admin, rules, name, *own)
        (registry := CollectorRegistry()).register(steering)
        server, _ = start_http_server(settings.metrics_port, settings.host, registry)
        address = join_address(settings.host, server.server_port)
        log.info("%s watches %s; its metrics are at http://%s/metrics", name, admin.url, address)
        with closing(steering):
            _steer(steering, min(settings.autoscale_window / POLLS_PER_WINDOW, LEASE_S / 3))


def _steer(steering: AutoscaleController, pause_s: float) -> NoReturn:
    """A wrong key or URL ends it, but only before it has once been answered."""
    was_answered, told = False, None
    while True:
        try:
            steering.poll(now_ms())
            was_answered, told = True, None
        except BatonError as error:
            if not (was_answered or isinstance(error, Unavailable)):
                raise
            if told != (told := str(error)):
                log.warning("holding still, because %s", told)
        time.sleep(pause_s)
