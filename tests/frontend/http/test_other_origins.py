"""What the origin checks assume about browsers, tested in a real browser."""

import httpx
import pytest
from playwright.sync_api import sync_playwright

from support.processes import started
from support.programs.browser import _QUIET, find_chromium

pytestmark = pytest.mark.slow

# All that a page can do to pass for a program behind a proxy.
DISGUISE = {"Accept-Language": "", "User-Agent": "curl", "Sec-Fetch-Mode": "cors", "X-Real-IP": "x"}
STATUS = "([url, options]) => fetch(url, options).then((r) => r.status, () => 'blocked')"


def test_a_browser_lets_in_the_allowed_origin_and_no_other_page(tmp_path):
    flags = "--discovery-dir", tmp_path, "--port", 0, "--allowed-origins", "http://friend.test"
    # Whatever the name, the browser reaches this frontend and nothing else.
    with started("frontend", *flags) as process, sync_playwright() as playwright:
        url = process.await_log(r"listening on (http://[^,\s]+)")[1]
        rules = f"--host-resolver-rules=MAP * 127.0.0.1:{httpx.URL(url).port}"
        arguments = [*_QUIET, "--no-proxy-server", rules]
        with playwright.chromium.launch(executable_path=find_chromium(), args=arguments) as browser:
            page = browser.new_page(user_agent="curl")  # As Firefox would let the page say.

            def status(target, **options):
                return page.evaluate(STATUS, [target, options])

            page.goto("http://rebound.test/live")
            assert status("/metrics", headers=DISGUISE) == 403
            assert status("/v1/completions", method="POST", headers=DISGUISE) == 403
            assert status("http://frontend/v1/models") == "blocked"

            page.goto("http://friend.test/live")
            assert status("http://frontend/v1/models", headers={"Authorization": "a"}) == 200
