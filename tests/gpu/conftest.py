"""`pytest tests/gpu` runs these on a GPU if there is one. Otherwise Triton interprets them."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            if name == "measured":
                terminalreporter.line(f"{report.head_line}: {value}")


@pytest.fixture
def measured(record_property):
    """Prints a line at the end of the run."""
    return lambda line: record_property("measured", line)


@pytest.fixture(scope="session")
def device():
    import torch

    from baton.kernels.triton.dots import IS_INTERPRETED

    if not (IS_INTERPRETED or torch.cuda.is_available()):
        pytest.skip("this torch cannot use the GPU; TRITON_INTERPRET=1 runs these on the CPU")
    return torch.device("cpu" if IS_INTERPRETED else "cuda:0")


@pytest.fixture(scope="session")
def build(device):
    """Makes a model and its memory. It is unchecked, so no fallback can hide a broken kernel."""
    from baton.kernels.device_memory import DeviceMemory
    from baton.kernels.layout import KvLayout
    from baton.kernels.triton.device_kernels import DeviceKernels
    from baton.kernels.triton.model import TritonModel

    def build(program, kv_dtype="float32", block_size=16, num_blocks=12, layout=None, **options):
        whole = KvLayout(program.kv_layers, block_size, kv_dtype, states=program.state_layers)
        memory = DeviceMemory(
            replace(layout or whole, has_transposed_keys=False), num_blocks, device
        )
        memory.tensor[:] = 0xFF  # NaN in every type: what has not been written must not count.
        options = {"kernels": DeviceKernels(), "enforce_eager": True} | options
        return TritonModel(program, memory, device=device, **options), memory

    return build


@pytest.fixture(scope="session")
def graphed(build, device):
    """Makes a model, its memory, and a list that grows with each replay."""
    from baton.kernels.triton.graphs import cuda_recorder

    def graphed(program, max_num_seqs=4, max_model_len=20, max_graph_rows=1, **options):
        sizes = {"max_num_seqs": max_num_seqs, "max_model_len": max_model_len}
        model, memory = build(program, max_graph_rows=max_graph_rows, **sizes, **options)
        record, replays = cuda_recorder() if device.type == "cuda" else lambda step: step, []

        def counted(step):
            step()
            replay = record(step)
            return lambda: replays.append(replay())

        model.attach(memory, counted)
        assert (memory.tensor == 0xFF).all(), "capturing wrote to the pool"
        return model, memory, replays

    return graphed


@pytest.fixture(scope="session")
def fallbacks():
    from baton.kernels.triton.device_kernels import DeviceKernels

    return DeviceKernels.fallbacks()
