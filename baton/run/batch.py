"""Running a batch. Each result is written as it comes, so an interrupted run loses none."""

import asyncio
import fcntl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import httpx
from tqdm import tqdm

from baton.run import batch_files
from baton.run.batch_files import Json, Line
from baton.run.server import Server, refusal
from baton.runtime.errors import SettingsError
from baton.runtime.private_files import private_opener

_MOST_TRIES, _LONGEST_PAUSE_S = 8, 30


@dataclass(slots=True)
class Batch:
    lines: list[Line]  # Those that earlier runs left to do.
    num_earlier: int
    output: TextIO
    num_succeeded: int = 0  # In this run.
    problems: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.num_earlier + len(self.lines)


@contextmanager
def open_batch(source: Path, output: Path | None, flags: Json) -> Iterator[Batch]:
    """`-` is standard input. Without a file for them, results go to standard output."""
    try:
        content = sys.stdin.buffer.read() if str(source) == "-" else source.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {source}: {error.strerror}") from error
    if not (lines := batch_files.read_lines(content, str(source), flags)):
        raise SettingsError(f"{source} holds no requests")
    if output is None:
        yield Batch(lines, 0, sys.stdout)
        return
    with ExitStack() as stack:
        try:
            file, done = stack.enter_context(_claim(output)), set[str]()
            if output.is_file() and output.stat().st_size:
                done = batch_files.resume(output, lines)
                file = stack.enter_context(_claim(output))  # A new file has taken its place.
        except BlockingIOError:
            raise SettingsError(f"another run is writing {output}; let it end first") from None
        except OSError as error:
            raise SettingsError(f"cannot write {output}: {error.strerror}") from error
        yield Batch([line for line in lines if line.id not in done], len(done), file)


@contextmanager
def _claim(output: Path) -> Iterator[TextIO]:
    with open(output, "a", opener=private_opener) as file:
        if output.is_file():  # Any number of runs may share /dev/null.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield file


async def run_batch(batch: Batch, server: Server, fields: Json, concurrency: int) -> None:
    """Counts in `batch` as it goes. `fields` are defaults for each body."""
    waiting = iter(batch.lines)

    async def work() -> None:
        for line in waiting:
            record = await _run_line(http, server, fields, line)
            try:
                batch.output.write(batch_files.to_line(record))
                batch.output.flush()
            except BrokenPipeError:
                raise
            except OSError as error:
                raise SettingsError(f"cannot write the results: {error.strerror}") from error
            if record["error"]:
                batch.problems.append(record["error"]["message"])
            else:
                batch.num_succeeded += 1
            bar.update()

    with tqdm(total=batch.total, initial=batch.num_earlier, unit="request", disable=None) as bar:
        async with httpx.AsyncClient(**server.client_options()) as http:
            tasks = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


async def _run_line(http: httpx.AsyncClient, server: Server, fields: Json, line: Line) -> Json:
    if line.problem or line.body is None:
        return batch_files.failure(line, "invalid_request", line.problem or "")
    body = fields | {"stream": False}
    if line.route == "/v1/responses" and "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    body |= {k: value for k, value in line.body.items() if value is not None and k != "stream"}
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
