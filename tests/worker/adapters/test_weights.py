"""The versions of models on external engines."""

import os

from baton.worker.adapters.weights import identify_weights
from support import models
from support.adapters import external_cluster
from support.fakes.vllm import Vllm
from support.in_process import workers_in_state


async def test_checkpoints_with_one_folder_name_are_versions_by_their_files(tiny_model, tmp_path):
    copy, tuned = (models.copy(tiny_model, tmp_path / run / "tiny") for run in ("copy", "tuned"))
    with (tuned / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    async with (
        Vllm(tiny_model) as first,
        Vllm(copy) as second,
        Vllm(tuned) as third,
        external_cluster("vllm", tiny_model, tmp_path, [first, second, third]) as (http, *adapters),
    ):
        listed = {each["id"]: each["version"] for each in await workers_in_state(http, "ready", 3)}
        original, copied, changed = (listed[adapter.card.id] for adapter in adapters)
    assert original == copied != changed


def test_one_changed_matrix_of_a_large_file_shows(tmp_path):
    with (file := tmp_path / "model.gguf").open("wb") as opened:
        opened.truncate(1 << 30)
    before = identify_weights(str(file))
    with file.open("r+b") as opened:
        opened.seek(123_456_789)
        opened.write(b"\x01" * (2 << 20))
    assert identify_weights(str(file)) != before


def test_weights_that_are_not_on_this_host_go_by_their_whole_name(tmp_path):
    for location in "org/model", f"{tmp_path}/absent/model.gguf", str(tmp_path), "a\0b":
        assert identify_weights(location) == location
