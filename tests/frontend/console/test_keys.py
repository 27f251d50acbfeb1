"""The console of a frontend that has a key, and the API reference."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from support.console import frontend
from support.processes import serving
from support.programs.browser import fix_reply_length, opened

pytestmark = pytest.mark.slow


def test_the_api_key_unlocks_the_console_and_its_chat(browser, tiny_model):
    flags = ["--engine", "mock", "--mock-speedup", "100", "--prefill", "0", "--api-key", "sésame"]
    with (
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
        expect(reply).to_contain_text("w-")  # The line under it names the worker.
        expect(reply.locator(".text")).not_to_be_empty()
        expect(reply.locator(".notice")).to_have_count(0)


@pytest.fixture(scope="module")
def locked_url(browser, tmp_path_factory):
    keys = "--admin-key", "admin", "--api-key", "user"
    with frontend(tmp_path_factory.mktemp("discovery"), *keys) as (_, url):
        yield url


def test_each_wrong_key_is_plainly_refused(browser, locked_url):
    with opened(browser, locked_url) as tab:
        page, box, hint = tab.page, tab.page.get_by_label("Admin key"), tab.page.locator("#unlock")
        expect(box).to_be_focused()
        expect(box).to_have_attribute("aria-invalid", "false")
        for key, notice in ("barley", ".bad"), ("user", ".warning"), ("oats", ".bad"):
            page.keyboard.type(f"{key}\n")
            expect(hint.locator(f".notice{notice}")).to_be_in_viewport()
            expect(box).to_have_attribute("aria-invalid", str(notice == ".bad").lower())
        expect(hint).to_contain_text("Wrong key")
        page.keyboard.type("admin\n")
        expect(page.locator("#connection")).to_have_text("Live")


def test_the_reference_shares_the_consoles_theme_and_leads_back_to_it(browser, locked_url):
    with opened(browser, f"{locked_url}/docs", color_scheme="dark") as tab:
        page = tab.page

        def brightness(selector, name):
            colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
            return min(map(int, re.findall(r"\d+", colour)[:3]))

        assert brightness(".opblock-summary-path", "color") > 128
        assert brightness("html", "backgroundColor") < 64
        page.get_by_role("button", name="Dark theme").click()
        assert brightness(".opblock-summary-path", "color") < 128
        page.get_by_role("link", name="Console").click()
        expect(page.locator("#connection")).to_have_text("Locked")
        expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_the_reference_knows_the_error_that_it_gets(browser, locked_url):
    with opened(browser, f"{locked_url}/docs") as tab:
        tab.page.get_by_text("/v1/models", exact=True).click()
        tab.page.get_by_role("button", name="Try it out").click()
        tab.page.get_by_role("button", name="Execute").click()
        status = tab.page.locator(".live-responses-table tbody .response-col_status")
        expect(status).to_have_text("401")


def test_every_route_lists_the_very_status_of_its_errors(locked_url):
    seen = set()
    with httpx.Client(base_url=locked_url) as http:
        for path, operations in http.get("/openapi.json").json()["paths"].items():
            url = re.sub(r"{\w+}", "nothing", path)
            for method, operation in operations.items():
                for headers, body in (
                    ({}, {}),
                    ({"origin": "http://elsewhere.example"}, {}),
                    ({"x-api-key": "admin"}, {}),
                    ({"x-api-key": "admin"}, []),
                ):
                    status = http.request(method, url, headers=headers, json=body).status_code
                    assert str(status) in operation["responses"], (method, path)
                    seen.add(status)
    assert seen >= {200, 400, 401, 403, 404, 503}
