import atexit
import gc
import os
import signal
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from baton.runtime.host import resources
from baton.runtime.settings.key_variables import KEY_VARIABLES
from support import models

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A developer's own settings must not reach the servers under test.
for name in [name for name in os.environ if name.startswith(("BATON_", "OTEL_"))]:
    del os.environ[name]
for name in KEY_VARIABLES:
    os.environ.pop(name, None)
# Nor may the secret that they make for themselves land in the developer's home.
_state = tempfile.TemporaryDirectory(prefix="baton-state-")
os.environ["XDG_STATE_HOME"] = _state.name
atexit.register(_state.cleanup)
os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
# Triton reads this when it is first imported, which transformers may do. Only `make gpu-check`
# turns it off. Otherwise cards are hidden, so that the suite is the same on every machine.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
# Tests run side by side, and torch's idle threads would spin on the others' cores.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests start hundreds of processes, and without cached bytecode each compiles the sources anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# In a shell's background job Ctrl-C is ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    """Tests also wait, so there are more processes than cores. Each may take 3 GB."""
    return min(resources.count_cores() + 1, 8, max(1, resources.memory_bytes() // (3 << 30)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that tests import are a million objects, which no collection need visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no process is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and a chat template. Read it, never change it."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save_tiny(folder)
    return folder


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return models.copy(tiny_model, tmp_path / "copy")
