"""The list of requests and the picked one: finding them, reading them, and trusting them."""

import re
from contextlib import ExitStack

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from support.console import (
    ALONE,
    PAIRED,
    amend_answers,
    complete,
    cut_texts,
    frontend,
    refuse,
    say,
)
from support.processes import started
from support.programs.browser import fix_reply_length, opened

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 390, "height": 740}, "has_touch": True, "is_mobile": True}
LAPTOP = {"viewport": {"width": 1280, "height": 720}}


def row_of(page, request_id):
    return page.locator(f"#requests [data-key='{request_id}']")


@pytest.mark.parametrize("device", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_an_address_or_a_row_brings_its_request_into_view(browser, cluster, device):
    older, newer = complete(cluster), complete(cluster)
    with opened(browser, f"{cluster.url}/#request={older}", **device) as tab:
        page = tab.page

        def expect_in_view(request_id):
            expect(page.locator("#detail h2")).to_contain_text(request_id)
            for part in "h2", ".facts":
                expect(page.locator(f"#detail {part}")).to_be_in_viewport(ratio=0.99)

        expect_in_view(older)
        page.evaluate("scrollTo(0, 0)")
        page.evaluate(f"location.hash = 'request={newer}'")
        expect_in_view(newer)
        row = row_of(page, older)
        row.evaluate("e => e.scrollIntoView({ block: 'end' })")
        row.tap() if device is PHONE else row.click()
        expect_in_view(older)


def test_a_damaged_id_is_reported_and_shows_no_other_request(browser, cluster):
    whole = complete(cluster)
    for damaged in whole[:-3], f"{whole}).", f"{whole}%2", "..", "", "<b>x":
        with opened(browser, f"{cluster.url}/#request={damaged}") as tab:
            expect(row_of(tab.page, whole)).to_be_visible()
            expect(tab.page.locator("#detail")).to_contain_text("This request cannot be shown")
            expect(tab.page.locator("#requests [aria-current]")).to_have_count(0)


def test_a_further_choice_and_a_replys_id_can_be_picked(tab, cluster):
    page, body = tab.page, {"model": PAIRED, "prompt": "hello", "n": 2, "max_tokens": 2}
    response = cluster.http.post("/v1/completions", json=body)
    first = response.headers["x-request-id"]
    complete(cluster)
    for given, meant in (f"{first}+1", f"{first}+1"), (response.json()["id"], first):
        page.goto(f"{cluster.url}/#request={given}")
        expect(page.locator("#detail h2 .id")).to_have_text(meant)
        expect(row_of(page, meant)).to_have_attribute("aria-current", "true")


@pytest.mark.parametrize("way", ["row", "button", "escape", "address"])
def test_a_picked_request_can_be_unpicked(tab, cluster, way):
    page, request_id = tab.page, complete(cluster)
    link = row_of(page, request_id).get_by_role("link")
    link.click()
    expect(page).to_have_url(re.compile(request_id))
    {
        "row": link.click,
        "button": page.get_by_role("button", name="Close").click,
        "escape": lambda: page.keyboard.press("Escape"),
        "address": lambda: page.evaluate("location.hash = ''"),
    }[way]()
    page.mouse.move(0, 0)
    page.get_by_label("Message").focus()
    expect(row_of(page, complete(cluster))).to_be_visible()  # So the page has polled since.
    expect(page.locator("#detail")).to_contain_text("No request selected")
    expect(page.locator("#requests [aria-current]")).to_have_count(0)
    assert "request=" not in page.url


def test_no_column_is_hidden_or_cut_at_any_width(tab, cluster):
    page, request_id = tab.page, complete(cluster)
    handover = {"source": cluster.decode, "cause": "moved", "target": cluster.decode}
    handover |= {"at_token": 12_000, "pause_ms": 32_000, "recomputed_tokens": 120_000}
    change = {"handovers": [handover], "fallback": "it was silent", "outcome": "cancelled"}
    change["tokens"] = dict.fromkeys(["prompt", "cached", "transferred", "generated"], 120_000)

    def lengthen(record):
        long = {"prefix_holder": cluster.decode, "cached_tokens": 120_000, "queued_tokens": 120_000}
        plan = record["plan"] | long | {"ttft_ms": 32_100, "delay_ms": 888, "cost": 32_988}
        return record | change | {"plan": plan, "candidates": [plan]}

    amend_answers(page, "**/admin/requests/*", lengthen)
    amend_answers(
        page, "**/admin/requests?*", lambda b: {"requests": [r | change for r in b["requests"]]}
    )
    page.goto(f"{cluster.url}/#request={request_id}")
    page.reload()
    expect(page.locator(".handovers")).to_contain_text("32 s")
    for width in 320, 360, 390, *range(440, 1400, 20):
        page.set_viewport_size({"width": width, "height": 740})
        assert (width, cut_texts(page, "main")) == (width, [])
    page.unroute_all(behavior="ignoreErrors")


def test_a_held_row_ends_though_newer_requests_have_pushed_it_out(tab, cluster):
    page = tab.page
    body = {"model": ALONE, "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as response:
        row = row_of(page, response.headers["x-request-id"])
        expect(row).to_contain_text("Running")
        row.hover()
        many = {"model": PAIRED, "prompt": "a", "n": 60, "max_tokens": 1}
        cluster.http.post("/v1/completions", json=many).raise_for_status()
        expect(page.locator("#held")).to_contain_text("New ones wait")
        expect(row).to_contain_text("Running")
    expect(row).to_contain_text("Cancelled")


def test_a_frontend_that_is_down_is_not_blamed_on_a_router(tab):
    page = tab.page
    expect(page.locator("#policy")).to_contain_text("routing")
    page.evaluate("""() => {
        const policy = document.getElementById("policy");
        new MutationObserver(() => (window.wasBlamed ||= /unavailable/.test(policy.textContent)))
            .observe(policy, { childList: true, subtree: true, characterData: true });
    }""")
    page.route("**/admin/router", lambda route: route.abort())  # The first to find it gone.
    for _ in range(2):
        page.wait_for_event("requestfailed")
    page.route("**/admin/**", lambda route: route.abort())
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    assert not page.evaluate("window.wasBlamed")


def test_a_routers_failure_is_not_claimed_once_the_frontend_is_lost(tab):
    refuse(tab.page, "**/admin/router", 503, "the router does not answer")
    expect(tab.page.locator("#policy")).to_have_text("router unavailable")
    refuse(tab.page, "**/admin/**", 503, "the proxy has no upstream")
    expect(tab.page.locator("#policy")).to_be_empty()


def test_after_real_deaths_each_worker_stands_with_its_own_figures(browser, tiny_model, tmp_path):
    flags = "--model", tiny_model, "--engine=mock", "--kv-transport=tcp", "--mock-speedup=0.2"
    with ExitStack() as stack:
        command = "decode-worker", *flags, "--discovery-dir", tmp_path
        processes = [stack.enter_context(started(*command)) for _ in range(3)]
        alive = {each.card(tmp_path).id: psutil.Process(each.pid) for each in processes}
        _, url = stack.enter_context(frontend(tmp_path))
        page = stack.enter_context(opened(browser, url)).page
        expect(page.locator("#figures")).to_contain_text("3 of 3")

        def kill_its_worker():
            while not (listed := httpx.get(f"{url}/admin/requests").json()["requests"]):
                page.wait_for_timeout(10)  # The page sends nothing unless it is driven.
            alive.pop(worker_id := listed[0]["decode_worker"]).kill()
            return worker_id

        fix_reply_length(page, 150)
        for process in alive.values():
            process.suspend()
        say(page, "hello")
        never_began = kill_its_worker()
        for process in alive.values():
            process.resume()
        expect(page.locator(".reply[aria-busy] .text")).not_to_be_empty()
        began = kill_its_worker()
        (finished,) = alive

        stats = page.locator(".reply-stats")
        expect(stats.locator(".path .tag")).to_have_text([began])
        expect(stats).to_contain_text(re.compile("first token in .* lost to a change of worker"))
        expect(stats.locator(".sequel")).to_contain_text(
            re.compile(rf"{finished} after token \d+ · paused [\d.]+ m?s · \d+ recomputed")
        )
        early = page.locator(".handovers tbody tr").first.locator("td")
        expect(early).to_have_text(["Worker lost", never_began, began, "0", *"\N{EN DASH}" * 2])
        for stage in "lost", "reroute", "pause":
            expect(page.locator(f"[data-stage={stage}] .bar")).to_be_visible()
