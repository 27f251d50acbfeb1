import os
import signal

import pytest
from hypothesis import HealthCheck, settings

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
os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
# Triton reads this when it is first imported, which transformers may do. Only `make gpu-check`
# turns it off. Otherwise cards are hidden, so that the suite is the same on every machine.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
# In a shell's background job Ctrl-C is ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and a chat template. Read it, never change it."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save_tiny(folder)
    return folder


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return models.copy(tiny_model, tmp_path / "copy")
