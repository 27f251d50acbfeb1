"""A program that follows a release's user docs works with every later release."""

from support.surface import documented, released, surface


async def test_every_promised_name_exists_and_every_documented_name_is_promised(
    tiny_model, tmp_path
):
    current, promised = await surface(tiny_model, tmp_path), released()
    assert sorted(promised - current) == [], "programs depend on these, so they must stay"
    assert sorted(documented(current) - promised) == [], "the docs show these; run `make surface`"
