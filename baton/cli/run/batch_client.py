"""Sending a batch's lines to one version of a model, and outlasting its server's restarts."""

import asyncio
import socket
import ssl
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx

from baton.cli.run import batch_files
from baton.cli.run.batch_files import Json, Line, ModelName, Origin
from baton.cli.run.server import Server, refusal
from baton.runtime.errors import SettingsError, Unavailable

_MOST_TRIES = 8
_MOST_TRIES_FOR_VERSION = 32  # While several serve side by side, any may answer.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 16.0
_LONGEST_RETRY_AFTER_S = 30
_OUTAGE_S = 60.0
_FIRST_CONTACT_S = 10.0  # If nothing has ever answered, --url is more likely to be wrong.
_PROBE_GAP_S, _PROBE_TIMEOUT_S = 0.25, 5.0
_DOWN = 502, 503, 504


class _Down(Unavailable):
    """The server, or the model on it, may be restarting."""

    def __init__(self, cause: object, response: httpx.Response | None = None) -> None:
        super().__init__(str(cause))
        self.response = response


class BatchClient:
    """Lines may name different models. Each keeps the origin of its first success."""

    def __init__(self, http: httpx.AsyncClient, server: Server) -> None:
        self._http, self._server = http, server
        self._origins: dict[ModelName, Origin] = {}
        self._probing = asyncio.Lock()
        self._num_answered = 0
        self._num_answered_at_failure: int | None = None
        self._was_reached = False

    async def keep_to(self, model: ModelName, origin: Origin) -> None:
        """For earlier results. Raises `SettingsError` if they came from something else."""
        if (other := self._origins.setdefault(model, origin)) != origin:
            raise SettingsError(
                f"the results so far mix {other} and {origin}; give another --output"
            )
        if origin.url != self._server.public_url:
            raise _mismatch(origin, Origin(self._server.public_url, None))
        if origin.model_version and await self._await_model(model) is None:
            raise _mismatch(origin, Origin(origin.url, None))

    async def run(self, line: Line, body: Json) -> Json:
        """Its record. Raises if the run cannot go on."""
        model = batch_files.model_name(body)
        for _ in range(_MOST_TRIES_FOR_VERSION):
            try:
                response = await self._post_until_answered(line.route, body, model)
            except _Down as error:
                return batch_files.failure(line, "no_answer", str(error))
            id_, reply = response.headers.get("x-request-id"), response.json()
            record = batch_files.result(line, response.status_code, id_, reply)
            if not response.is_success:
                code, problem = f"http_{response.status_code}", str(refusal(response))
                return record | {"error": batch_files.failure(line, code, problem)["error"]}
            origin = Origin(self._server.public_url, response.headers.get("x-baton-version"))
            if (first := self._origins.setdefault(model, origin)) == origin:
                return record | origin.to_fields()
            if first.model_version not in (await self._await_model(model) or ()):
                raise _mismatch(first, origin)
        return batch_files.failure(line, "other_version", "only another version would answer it")

    async def _post_until_answered(
        self, route: str, body: Json, model: ModelName
    ) -> httpx.Response:
        """Raises `_Down` if this line alone gets no answer."""
        pause_s, num_answered = _FIRST_PAUSE_S, self._num_answered
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                response = await self._post(route, body, model)
            except _Down as error:
                if not tries_left:
                    return self._give_up(error, others_answered=self._num_answered > num_answered)
                await asyncio.sleep(max(pause_s, _retry_after_s(error.response, default=0)))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                await self._await_model(model)
            else:
                if response.status_code != 429 or not tries_left:
                    break
                await asyncio.sleep(_retry_after_s(response, default=2))
        if response.status_code in (401, 403) or not _has_json(response):
            raise refusal(response)  # Every line would fail alike.
        self._num_answered += 1
        return response

    def _give_up(self, error: _Down, others_answered: bool) -> httpx.Response:
        """The run ends too, unless the fault may be this one line's."""
        is_second = self._num_answered_at_failure == self._num_answered
        self._num_answered_at_failure = self._num_answered
        if error.response is not None and _has_json(error.response):
            if others_answered or not is_second:
                return error.response
        elif others_answered:
            raise error
        raise Unavailable(str(error)) from error

    async def _post(self, route: str, body: Json, model: ModelName) -> httpx.Response:
        response = await self._send("POST", route, json=body, extensions={"trace": _keep_alive})
        # Without a stated length, the end of a connection passes for that of a reply.
        if response.is_success and _is_typed_json(response) and not _has_json(response):
            raise _Down("the reply broke off")
        # A frontend that has just started may know other models, and not yet this one.
        if response.status_code == 404 and model in self._origins:
            raise _Down(refusal(response), response)
        return response

    async def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            with self._server.reaching():
                response = await self._http.request(method, path, **options)
        except Unavailable as error:
            if _is_lasting(error):
                raise
            raise _Down(error) from error
        self._was_reached = True
        if response.status_code in _DOWN:
            raise _Down(refusal(response), response)
        return response

    async def _await_model(self, model: ModelName) -> list[str] | None:
        """Its ready versions, or None if the server does not say. Raises if it stays down."""
        began_s = time.monotonic()
        async with self._probing:
            while True:
                try:
                    versions = await self._list_versions(model)
                    break
                except _Down as error:
                    patience_s = _OUTAGE_S if self._was_reached else _FIRST_CONTACT_S
                    if time.monotonic() - began_s > patience_s:
                        raise Unavailable(f"{error}, after {patience_s:g} s of trying") from error
                await asyncio.sleep(_PROBE_GAP_S)
        if (
            versions
            and (origin := self._origins.get(model))
            and origin.model_version not in versions
        ):
            raise _mismatch(origin, Origin(origin.url, versions[-1]))
        return versions

    async def _list_versions(self, name: ModelName) -> list[str] | None:
        path = f"/v1/models/{quote(name, safe='').replace('.', '%2E')}" if name else "/v1/models"
        response = await self._send("GET", path, timeout=_PROBE_TIMEOUT_S)
        if response.status_code in (401, 403):
            raise refusal(response)
        was_listed = name in self._origins and self._origins[name].model_version
        if response.status_code == 404 and was_listed:
            raise _Down(refusal(response))
        try:
            entries = [response.json()] if name else response.json()["data"]
            generating = [entry for entry in entries if entry["task"] in ("generate", None)]
            versions = [version for entry in generating for version in entry["versions"]]
        except (ValueError, LookupError, TypeError):
            return None
        if not versions and (generating or was_listed):
            raise _Down(f"{name or 'the model'} has no decode worker")
        return versions or None


def _mismatch(first: Origin, now: Origin) -> SettingsError:
    why = " (another engine, weights, quantization, tokenizer or template)" * (now.url == first.url)
    return SettingsError(
        f"the results so far are from {first}, and this is another model{why}: {now}; "
        "go back to the first, or give another --output"
    )


def _is_typed_json(response: httpx.Response) -> bool:
    return "json" in response.headers.get("content-type", "")


def _has_json(response: httpx.Response) -> bool:
    with suppress(ValueError):
        response.json()
        return _is_typed_json(response)
    return False


def _retry_after_s(response: httpx.Response | None, default: int) -> int:
    given = response.headers.get("retry-after", "") if response is not None else ""
    return min(int(given[:9]), _LONGEST_RETRY_AFTER_S) if given.isdecimal() else default


def _is_lasting(error: BaseException | None) -> bool:
    """No restart mends a certificate that is not trusted, or a key that no header can hold."""
    while error and not isinstance(error, ssl.SSLCertVerificationError | httpx.LocalProtocolError):
        error = error.__cause__ or error.__context__
    return error is not None


async def _keep_alive(event: str, details: Json) -> None:
    """A reply may take any time, so only TCP can notice a host that vanishes or reboots."""
    if event == "connection.connect_tcp.complete":
        connection = details["return_value"].get_extra_info("socket")
        with suppress(OSError, AttributeError):  # macOS has other names.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE:
                connection.setsockopt(socket.IPPROTO_TCP, option, 5)
