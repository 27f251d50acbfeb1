"""A program written against a release works with every later one."""

from support.surface import released, surface


async def test_nothing_released_is_removed_and_nothing_is_added_unawares(tiny_model, tmp_path):
    now, before = await surface(tiny_model, tmp_path), released()
    assert sorted(before - now) == [], "programs depend on these, so they must stay"
    assert sorted(now - before) == [], "if these are meant to last, run `make surface`"
