"""The `overrides` fixture."""

import subprocess
import sys

import pytest


def test_overrides_reach_a_child_process_when_it_imports_their_module(overrides):
    overrides.set("baton.supervisor.watchdog.FROZEN_S", 0.25)
    overrides.set("baton.supervisor.watchdog.HUNG_S", 0.5)
    code = (
        "import sys; print('baton' in sys.modules);"
        "from baton.supervisor.watchdog import FROZEN_S, HUNG_S; print(FROZEN_S, HUNG_S)"
    )
    output = subprocess.check_output([sys.executable, "-Pc", code], text=True)
    assert output.split() == ["False", "0.25", "0.5"]


def test_an_override_of_a_missing_constant_fails(overrides):
    with pytest.raises(AttributeError):
        overrides.set("baton.supervisor.watchdog.MISSPELT_S", 1)
