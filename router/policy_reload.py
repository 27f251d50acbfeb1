"""Applies edits to the `[router]` table of the `--config` file while the process runs."""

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
    settings: PolicySettings, set_policy: Callable[[RouterSettings], None]
) -> None:
    """Poll the file by its path, which still works after a rename or a ConfigMap's symlink swap."""
    if settings.config is None:
        return
    file_policy, content, last_loaded = settings.router, None, None
    while True:
        previous, content = content, await asyncio.to_thread(_content, settings.config)
        # Two polls must agree, so that a file that an editor is still writing is not loaded.
        if content == previous != last_loaded:
            is_first, last_loaded = last_loaded is None, content
            try:
                policy = await asyncio.to_thread(reload_policy, settings)
            except SettingsError as error:
                log.error("the old policy stays in force: %s", error)
            else:
                if policy != file_policy:  # Other edits must not undo a PATCH /admin/router.
                    set_policy(file_policy := policy)
                elif not is_first:
                    log.info(
                        "%s changed, but not the policy: flags and variables win over it, "
                        "and other settings need a restart",
                        settings.config,
                    )
        await asyncio.sleep(_POLL_S)


def _content(file: Path) -> tuple[bytes, ...]:
    """An empty tuple means that the file cannot be read, which counts as a change too."""
    with suppress(OSError):
        return (file.read_bytes(),)
    return ()
