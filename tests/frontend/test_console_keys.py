"""The console of a frontend that has an API key."""

import pytest
from playwright.sync_api import expect

from support.browser import chromium, fix_reply_length, opened
from support.processes import serving

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def test_the_api_key_unlocks_the_console_and_its_chat(tiny_model):
    flags = ["--engine", "mock", "--mock-speedup", "100", "--prefill", "0", "--api-key", "sésame"]
    with (
        chromium() as browser,
        serving(tiny_model, *flags) as (_, http),
        opened(browser, str(http.base_url)) as tab,
    ):
        page = tab.page
        fix_reply_length(page, 30)

        def enter(label, text):
            page.get_by_label(label, exact=True).fill(text)
            page.keyboard.press("Enter")

        enter("Message", "hello")
        expect(page.locator("#transcript")).to_contain_text("enter this frontend's key")
        enter("API key", "barley")
        expect(page.locator("#unlock")).to_contain_text("refused that key")
        enter("API key", "sésame")
        expect(page.locator("#connection")).to_have_text("Live")
        enter("Message", "hello again")
        reply = page.locator(".reply").last
        expect(reply).to_contain_text("w-")  # Its receipt names the worker.
        expect(reply.locator(".text")).not_to_be_empty()
        expect(reply.locator(".notice")).to_have_count(0)
