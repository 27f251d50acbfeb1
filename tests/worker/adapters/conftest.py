import pytest

from support.fakes.vllm import Vllm
from support.programs import llamacpp


@pytest.fixture(scope="session")
def real_gguf(tmp_path_factory):
    return llamacpp.write_default_model(tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="package")
def llama(real_gguf):
    with llamacpp.llama_server(real_gguf) as server:
        yield server


@pytest.fixture
async def vllm(tiny_model):
    async with Vllm(tiny_model) as server:
        yield server
