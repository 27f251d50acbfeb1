"""The steps that a GPU worker times as it starts."""

import pytest

from baton.engine.calibration import StepLimits, gpu_calibration_steps
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.pages import PageCounts

LAYOUT = KvLayout.uniform(1, 1, 8, 16, "float16")


def steps_for(num_blocks, limits, max_positions, counts=PageCounts()):  # noqa: B008
    memory = KvMemory(LAYOUT, num_blocks)
    return gpu_calibration_steps(memory, StepLimits(*limits), max_positions, 100, counts)


def test_a_large_pool_is_timed_up_to_the_limits():
    steps = steps_for(30_000, (256, 8192), 131_072)
    assert max(step.work().num_tokens for step in steps) == 8192
    assert (256, 256 * 1025) in {(len(step.chunks), step.work().num_context) for step in steps}
    assert max(step.chunks[0].start for step in steps) == 16_384


@pytest.mark.parametrize("counts", [PageCounts(), PageCounts(window_block=2, state=3)])
@pytest.mark.parametrize(
    ("num_blocks", "limits", "max_positions"),
    [(6, (256, 8192), 4096), (900, (7, 100), 4096), (900, (64, 1), 4096), (900, (64, 2048), 9)],
)
def test_steps_fit_and_no_page_is_used_twice(num_blocks, limits, max_positions, counts):
    for step in steps_for(num_blocks, limits, max_positions, counts):
        assert 1 <= len(step.chunks) <= limits[0]
        assert step.work().num_tokens <= limits[1]
        pages = []
        for chunk in step.chunks:
            assert 0 <= chunk.start < chunk.start + len(chunk.tokens) <= max_positions
            pages += [*chunk.blocks, *(page for each in chunk.window_blocks for page in each)]
            pages += chunk.state.saves[0][1] if chunk.state else []
        assert len(set(pages)) == len(pages)
        assert max(pages) < num_blocks
