"""Headless Chromium, driven by Playwright."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.programs.debian import require_programs

_NAMES = "chromium", "chromium-browser", "google-chrome"
# Without these, Chromium contacts Google's servers at every start.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def _on_path():
    return next(filter(None, map(shutil.which, _NAMES)), None)


def find_chromium():
    """The one on PATH, or else Debian's. It needs too many libraries to be merely unpacked."""
    if not _on_path():
        require_programs({"chromium": "chromium"})
    return _on_path()


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so no async test can."""
    program = find_chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET) as browser,
    ):
        yield browser


class Tab:
    """A page, with the URLs that it has fetched, its console errors and its exceptions."""

    def __init__(self, page):
        self.page, self.urls, self.errors, self.exceptions = page, [], [], []
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.exceptions.append(error.stack))


@contextmanager
def opened(browser, url, **options):
    """A tab of its own at `url`. An exception that its scripts do not catch fails the test."""
    with browser.new_context(**{"viewport": {"width": 1400, "height": 1000}} | options) as context:
        tab = Tab(context.new_page())
        tab.page.goto(url)
        yield tab
        assert not tab.exceptions


def fix_reply_length(page, num_tokens):
    """The mock could end a reply at any token. Returns the bodies that the page sends."""
    bodies = []

    def amend(route):
        bodies.append(route.request.post_data_json)
        amended = bodies[-1] | {"ignore_eos": True, "max_tokens": num_tokens}
        route.continue_(post_data=json.dumps(amended))

    page.route("**/v1/chat/completions", amend)
    return bodies
