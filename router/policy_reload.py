"""Taking up edits to the `[router]` table of `--config`."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from baton.runtime.errors import SettingsError
from baton.runtime.settings.router import PolicySettings, RouterSettings
from baton.runtime.settings.sources import reload_policy

log = logging.getLogger(__name__)

_POLL_S = 0.25


async def reload_on_change(
    settings: PolicySettings, adopt: Callable[[RouterSettings], None]
) -> None:
    """The file is read by name each time, which sees through renames and swapped links."""
    if settings.config is None:
        return
    in_file, read, checked = settings.router, None, None
    while True:
        previous, read = read, await asyncio.to_thread(_content, settings.config)
        # Seen twice, so that an editor is not caught between emptying the file and writing it.
        if read == previous != checked:
            is_first, checked = checked is None, read
            try:
                policy = await asyncio.to_thread(reload_policy, settings)
            except SettingsError as error:
                log.error("the old policy stays in force: %s", error)
            else:
                if policy != in_file:  # An edit elsewhere in the file does not undo a PATCH.
                    adopt(in_file := policy)
                elif not is_first:
                    log.info(
                        "%s changed, but not the policy: flags and variables win over it, "
                        "and other settings need a restart",
                        settings.config,
                    )
        await asyncio.sleep(_POLL_S)


def _content(file: Path) -> tuple[bytes, ...]:
    with suppress(OSError):
        return (file.read_bytes(),)
    return ()
