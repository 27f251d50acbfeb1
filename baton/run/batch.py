"""Running a batch. Each result is written as it comes, so an interrupted run loses none."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import httpx
from tqdm import tqdm

from baton.run import batch_files
from baton.run.batch_files import Json, Line
from baton.run.server import Server, refusal
from baton.runtime.errors import SettingsError

_MOST_TRIES, _LONGEST_PAUSE_S = 8, 30


@dataclass(frozen=True, slots=True)
class Batch:
    lines: list[Line]  # Those that are still to do.
    num_done: int
    output: TextIO


@contextmanager
def open_batch(source: Path, output: Path | None) -> Iterator[Batch]:
    """`-` is standard input. Without a file for them, results go to standard output."""
    try:
        content = sys.stdin.buffer.read() if str(source) == "-" else source.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {source}: {error.strerror}") from error
    if not (lines := batch_files.read_lines(content, str(source))):
        raise SettingsError(f"{source} holds no requests")
    if output is None:
        yield Batch(lines, 0, sys.stdout)
        return
    try:
        done = batch_files.resume(output, lines) if output.is_file() else set()
        file = output.open("a")
    except OSError as error:
        raise SettingsError(f"cannot write {output}: {error.strerror}") from error
    with file:
        yield Batch([line for line in lines if line.id not in done], len(done), file)


async def run_batch(batch: Batch, server: Server, fields: Json, concurrency: int) -> int:
    """Returns the number that failed. `fields` are defaults for each body."""
    waiting, num_failed = iter(batch.lines), 0
    total = batch.num_done + len(batch.lines)

    async def work() -> None:
        nonlocal num_failed
        for line in waiting:
            record = await _run_line(http, server, fields, line)
            num_failed += record["error"] is not None
            try:
                batch.output.write(batch_files.to_line(record))
                batch.output.flush()
            except BrokenPipeError:
                raise
            except OSError as error:
                raise SettingsError(f"cannot write the results: {error.strerror}") from error
            bar.update()

    with tqdm(total=total, initial=batch.num_done, unit="request", disable=None) as bar:
        async with httpx.AsyncClient(**server.client_options()) as http:
            tasks = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
    return num_failed


async def _run_line(http: httpx.AsyncClient, server: Server, fields: Json, line: Line) -> Json:
    if line.problem or line.body is None:
        return batch_files.failure(line, "invalid_request", line.problem or "")
    if line.route == "/v1/responses" and "max_tokens" in fields:
        fields = fields | {"max_output_tokens": fields["max_tokens"]}
    body = fields | line.body | {"stream": False}
    if server.model:  # A file that was made for another service names that one's model.
        body["model"] = server.model
    for _ in range(_MOST_TRIES):
        with server.reaching():
            response = await http.post(line.route, json=body)
        if response.status_code not in (429, 503):
            break
        pause = response.headers.get("retry-after", "")
        await asyncio.sleep(min(int(pause) if pause.isdecimal() else 2, _LONGEST_PAUSE_S))
    if response.status_code in (401, 403) or "json" not in response.headers.get("content-type", ""):
        raise refusal(response)  # Every line would fail alike.
    id_ = response.headers.get("x-request-id")
    record = batch_files.result(line, response.status_code, id_, response.json())
    if not response.is_success:
        problem = str(refusal(response))
        record["error"] = batch_files.failure(line, f"http_{response.status_code}", problem)[
            "error"
        ]
    return record
