"""Serves the console at `/` and the API reference at `/docs`. Neither loads from other servers.

`static/` holds plain ES modules and CSS, with no build step. Start reading at `main.js`. An edit
shows on reload, and a new file after a restart. Build elements with `shared/dom.js`, which treats
strings only as text. The pages allow no inline script or style, and no framing.
"""

import hashlib
from collections.abc import Callable
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from fastapi import FastAPI, Request, Response

_STATIC = Path(__file__).with_name("static")
# `mimetypes` depends on the host's configuration, and browsers refuse a module of the wrong type.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # Revalidate, so that an upgrade is seen.
}


def add_console(app: FastAPI) -> None:
    """Serve the console and Swagger UI. The app must have been made with `docs_url=None`."""
    served: dict[str, Traversable] = {"/": _STATIC / "index.html", "/docs": _STATIC / "docs.html"}
    for asset in _STATIC.rglob("*"):
        if asset.suffix in (".css", ".js", ".svg"):
            served[f"/console/{asset.relative_to(_STATIC)}"] = asset
    for name in "swagger-ui-bundle.js", "swagger-ui.css":
        served[f"/console/{name}"] = files("fastapi_offline") / "static" / name
    # A route for each file, so that no part of a URL ever reaches the file system.
    for path, file in served.items():
        app.add_route(path, _sender(file), methods=["GET"], include_in_schema=False)


def _sender(file: Traversable) -> Callable[[Request], Response]:
    media_type = _MEDIA_TYPES[Path(file.name).suffix]

    def send(request: Request) -> Response:  # Not async, so it reads off the event loop.
        content = file.read_bytes()
        # Hash the content, since reproducible builds give every file the same date.
        etag = f'"{hashlib.blake2b(content, digest_size=12).hexdigest()}"'
        headers = _HEADERS | {"etag": etag}
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=media_type)

    return send
