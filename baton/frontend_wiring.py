"""The parts of a frontend process, put together."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from baton.frontend.catalog import Catalog
from baton.frontend.http.app import make_app
from baton.frontend.http.server import serving
from baton.frontend.membership import Membership
from baton.runtime.errors import SettingsError
from baton.runtime.file_discovery import FileDiscovery
from baton.runtime.grpc_events import GrpcEventBus
from baton.runtime.network import join_address, listen
from baton.runtime.settings import Settings

log = logging.getLogger(__name__)


def prepare_frontend(settings: Settings) -> AbstractAsyncContextManager[str]:
    """Blocks while it reads the model's text files. The result serves, and gives its URL."""
    if settings.served_model_name and not settings.model:
        raise SettingsError(
            "--served-model-name names a model: give it to the workers, or add --model"
        )
    catalog = Catalog(settings)
    membership = Membership(catalog, FileDiscovery(settings.discovery_folder), GrpcEventBus())
    listener = listen(settings.host, settings.http_port, "--http-port")
    return _serve(settings, catalog, membership, listener)


@asynccontextmanager
async def _serve(
    settings: Settings, catalog: Catalog, membership: Membership, listener: socket.socket
) -> AsyncIterator[str]:
    url = f"http://{join_address(settings.host, listener.getsockname()[1])}"
    app = make_app(catalog, membership, settings.admin_key)
    async with serving(app, listener, membership.run()):
        log.info("listening on %s, for workers in %s", url, settings.discovery_folder)
        yield url
