"""The `overrides` fixture: shorter timeouts, in this process and in those that a test starts.

    overrides.set("baton.supervisor.watchdog.FROZEN_S", 1)

Baton has no flag for these. Child processes get them from a `sitecustomize.py` on `PYTHONPATH`.

Shorten a timeout only if a healthy but slow process cannot make the test fail by running into it.
Retry delays, poll intervals and waits for a server that is known to be down are always safe.
"""

import os
import shutil
from pathlib import Path


class Overrides:
    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self._script = monkeypatch, folder / "sitecustomize.py"
        shutil.copy(Path(__file__).with_name("import_hook.py"), self._script)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def set(self, dotted_name, value):
        """Sets a module's constant, here and in later children. It must exist."""
        self._monkeypatch.setattr(dotted_name, value)
        self.run_in_children(f"set_on_import({dotted_name!r}, {value!r})")

    def run_in_children(self, code):
        """Runs `code` at the start of every Python process that the test starts from now on."""
        with self._script.open("a") as script:
            print(code, file=script)
