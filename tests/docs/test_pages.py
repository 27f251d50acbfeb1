"""Whatever the manual names, exists."""

import re
from pathlib import Path

import pytest

from baton.cli.run.batch_files import read_lines
from baton.runtime.settings.sources import load_settings
from baton.runtime.traffic_trace import read_traffic_trace
from support.pages import PAGES, ROOT, blocks, command_lines, prose
from support.surface import parser_of, released

WORDS = {word for line in released() for word in line.split()} | {"--help"}
# These pages also speak of other programs' flags.
FOREIGN = {f"docs/{name}.md" for name in ("compose", "engines", "moving", "performance")}

each_page = pytest.mark.parametrize("page", PAGES)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def quoted(page, pattern):
    spans = re.findall(r"`([^`]+)`", prose(page))
    return {found for span in spans for found in re.findall(pattern, span)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (ROOT / page).parent.joinpath(path).resolve() if path else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(str(target.relative_to(ROOT)))


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


@each_page
def test_flags_variables_metrics_and_routes_exist(page):
    named = quoted(page, r"\bBATON_[A-Z_]*[A-Z]\b") | quoted(page, r"\bbaton_[a-z_]+\b")
    named |= quoted(page, r"(?:^| )(/(?:v1|admin)/[a-z_/{}]*[a-z}])")
    if page not in FOREIGN:
        named |= quoted(page, r"(?<![\w=\"-])--[a-z][a-z-]+")
    assert named - WORDS == set()


@each_page
def test_source_files_exist(page):
    tops = "|".join(path.name for path in ROOT.iterdir() if path.is_dir())
    for path in quoted(page, rf"^(?:{tops})/[\w./]*$"):
        assert (ROOT / path).exists() or (ROOT / "tests" / path).exists(), path


def test_the_metrics_table_is_whole():
    metrics = {word for word in WORDS if word.startswith("baton_")}
    listed = quoted("docs/observing.md", r"\w+") | quoted("docs/autoscaling.md", r"\w+")
    assert {name for name in metrics if not {name, name[6:]} & listed} == set()


@each_page
def test_commands_are_valid(page):
    for command, *arguments in command_lines(page, "baton"):
        if not any(word.startswith("[") for word in arguments):  # That would be a synopsis.
            flags = vars(parser_of(command).parse_args(arguments))
            if flags.get("config") and not Path(flags["config"]).exists():
                del flags["config"]
            load_settings(command, flags, {})


def test_files_open(tmp_path):
    (config,), (trace,) = blocks("docs/settings.md", "toml"), blocks("docs/replay.md", "json")
    (file := tmp_path / "example").write_text(config)
    assert load_settings("serve", {"config": file}, {}).router.mode == "least-loaded"
    file.write_text(trace)
    assert len(read_traffic_trace(file)) == 1
    (batch,) = blocks("docs/local.md", "json")
    assert [line.problem for line in read_lines(batch.encode(), "", {})] == [None]


def test_quoted_source_is_current():
    (code,) = blocks("docs/families.md", "python")
    assert code in (ROOT / "engine/models/llama.py").read_text()
