"""The environment that all tests run in, the choice of which tests run, and the shared fixtures."""

import atexit
import gc
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from baton.engine.loading.devices import find_gpus
from baton.runtime.host import resources
from baton.runtime.settings.key_variables import KEY_VARIABLES
from support import models
from support.overrides import Overrides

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
# The cluster secret that services generate must not end up in the developer's home folder.
_state = tempfile.TemporaryDirectory(prefix="baton-state-")
os.environ["XDG_STATE_HOME"] = _state.name
atexit.register(_state.cleanup)
# Nor must packed weights. Other programs' caches, such as the hub's, stay where they are.
_cache = tempfile.TemporaryDirectory(prefix="baton-cache-")
_own_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
with suppress(OSError):
    (_own_cache / "huggingface").mkdir(parents=True, exist_ok=True)
for entry in set(_own_cache.glob("*")) - {_own_cache / "baton"}:
    Path(_cache.name, entry.name).symlink_to(entry)
os.environ["XDG_CACHE_HOME"] = _cache.name
atexit.register(_cache.cleanup)
os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
# Tests run side by side, and torch's idle threads would spin on the others' cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # For the tests that ask for more threads.
# The tests start hundreds of processes, and without cached bytecode each compiles the sources anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# In a shell's background job Ctrl-C is ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Picks the device, and leaves out slow tests unless a path or a `-m` chooses otherwise."""
    if config.args_source != pytest.Config.ArgsSource.ARGS and not config.option.markexpr:
        config.option.markexpr = "not slow"
    # Triton reads this when it is first imported, which transformers may do.
    if "TRITON_INTERPRET" not in os.environ:
        os.environ["TRITON_INTERPRET"] = "0" if _uses_gpu(config) else "1"
    if os.environ["TRITON_INTERPRET"] == "1":
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""


def _uses_gpu(config):
    """Only a run of tests/gpu alone does, so that the whole suite is the same on every machine."""
    folder, start = Path(__file__).resolve().parent / "gpu", config.invocation_params.dir
    paths = [(start / each.partition("::")[0]).resolve() for each in config.args]
    return all(path.is_relative_to(folder) for path in paths) and find_gpus().count > 0


def pytest_xdist_auto_num_workers():
    """More processes than cores, because tests spend time waiting. Each may take 3 GB."""
    return min(resources.count_cores() + 1, 8, max(1, resources.memory_bytes() // (3 << 30)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Tests import libraries with a million objects. Keep the garbage collector away from them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Starts the longest files first, so that no process is left alone with one at the end.

    As an estimate, those are the files that have slow tests, even if these are deselected.
    """
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def quick_discovery():
    """In-process clusters wait for a poll of the discovery folder each time that a worker joins."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("baton.runtime.discovery.file._POLL_S", 0.04)
        yield


@pytest.fixture
def overrides(monkeypatch, tmp_path_factory):
    return Overrides(monkeypatch, tmp_path_factory.mktemp("overrides"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and a chat template. Tests must not change it."""
    return models.copy(models.cached_tiny(), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return models.copy(tiny_model, tmp_path / "copy")
