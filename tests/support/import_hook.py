"""The start of the `sitecustomize.py` that `support.overrides` gives to child processes."""

import importlib.util
import sys


class _SetOnImport:
    """Sets a module's constant right after its import, without causing that import itself."""

    def __init__(self, dotted_name, value):
        self._module, _, self._constant = dotted_name.rpartition(".")
        self._value, self._has_run = value, False

    def find_spec(self, name, path, target=None):
        if name != self._module or self._has_run:
            return None
        self._has_run = True
        spec = importlib.util.find_spec(name)
        exec_module = spec.loader.exec_module

        def exec_and_set(module):
            exec_module(module)
            setattr(module, self._constant, self._value)

        spec.loader.exec_module = exec_and_set
        return spec


def set_on_import(dotted_name, value):
    sys.meta_path.insert(0, _SetOnImport(dotted_name, value))
