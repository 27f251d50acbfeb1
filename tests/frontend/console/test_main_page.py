"""The console's main paths: the pools, a chat, a request's timeline, and the static files."""

import os
import re

import pytest
from playwright.sync_api import expect

from support.console import ALONE, MARKUP, PAIRED, say
from support.programs.browser import fix_reply_length


def test_the_pools_show_each_worker_under_its_model_and_role(tab, cluster):
    page = tab.page
    paired = page.locator(".model", has_text=PAIRED)
    for role, worker_id in ("prefill", cluster.prefill), ("decode", cluster.decode):
        card = paired.locator(f".pool[data-role={role}] .worker")
        expect(card).to_contain_text(re.compile(f"{worker_id}ready.*0 running0 waiting"))
        counts = re.findall(r"\d+", card.locator(".blocks").inner_text())
        assert sum(map(int, counts)) == 4096 // 16
    expect(page.locator(".model", has_text=ALONE)).to_contain_text("None is running, so decode")
    expect(page.locator("#figures")).to_contain_text("3 of 3")
    expect(page.locator("#policy")).to_contain_text("disaggregation always")


def test_a_chat_names_its_workers_and_leads_to_its_timeline_plan_and_trace(tab, cluster):
    page = tab.page
    bodies = fix_reply_length(page, 30)
    say(page, question := os.urandom(40).hex())
    stats = page.locator(".reply-stats")
    expect(stats.locator(".tag")).to_have_text([cluster.prefill, cluster.decode])
    (record,) = cluster.http.get("/admin/requests?limit=1").json()["requests"]
    assert record["tokens"]["transferred"] >= 16
    expect(stats).to_contain_text(f"{record['tokens']['transferred']} tokens moved")

    stats.get_by_role("link", name="Details").click()
    detail = page.locator("#detail")
    expect(detail).to_be_focused()
    expect(detail).to_contain_text(record["id"])
    for where, name in ("frontend", "route"), ("prefill", "prefill"), ("decode", "transfer"):
        expect(detail.locator(f"[data-role={where}] [data-stage={name}] .bar")).to_be_visible()
    chosen = detail.get_by_role("row").filter(has_text="chosen")
    expect(chosen.locator(".tag")).to_have_text([cluster.prefill, cluster.decode])
    expect(detail).to_contain_text(re.compile(r"predicted [\d.]+ m?s .* it took [\d.]+ m?s"))
    link = detail.get_by_role("link", name="Open trace")
    expect(link).to_have_attribute("href", f"{cluster.traces}/trace/{record['trace_id']}")
    for title in "Generated tokens/s", "Time to first token":
        expect(page.get_by_role("img", name=f"{title}: at most")).to_be_visible()

    answer = page.locator(".reply .text").text_content()
    say(page, "and then?")
    expect(stats).to_have_count(2)
    assert [each["content"] for each in bodies[1]["messages"]] == [question, answer, "and then?"]
    assert not tab.errors
    assert all(url.startswith(f"{cluster.url}/") for url in tab.urls)


def test_a_reply_shows_as_it_streams_and_stopping_cancels_it(tab, cluster):
    page = tab.page
    fix_reply_length(page, 900)
    page.get_by_label("Model").select_option(ALONE)
    say(page, "go on")
    expect(page.locator(".reply[aria-busy] .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply")).to_contain_text("Stopped")
    expect(page.locator("#detail")).to_contain_text("Cancelled")
    expect(page.locator(".reply-stats .tag")).to_have_count(1)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_markup_in_a_prompt_a_models_name_or_an_error_stays_text(tab):
    page = tab.page
    say(page, f"!{MARKUP}")
    expect(page.locator(".question")).to_have_text(f"!{MARKUP}")
    expect(page.locator(".reply .notice")).to_contain_text(MARKUP)
    expect(page.locator(".model h3")).to_have_text([ALONE, PAIRED])
    expect(page.locator("main img, main em")).to_have_count(0)


@pytest.mark.parametrize("path", ["/", "/docs", "/console/main.js"])
def test_files_are_guarded_revalidated_and_out_of_the_schema(cluster, path):
    http = cluster.http
    headers = http.head(path).raise_for_status().headers
    assert "script-src 'self';" in headers["content-security-policy"]
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-cache")
    assert http.get(path, headers={"if-none-match": headers["etag"]}).status_code == 304
    assert http.get(path, headers={"if-none-match": '"older"'}).status_code == 200
    assert path not in http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize("path", ["/nothing", "/console/nothing.js", "/console/..%2Froutes.py"])
def test_an_unknown_path_has_the_usual_error(cluster, path):
    response = cluster.http.get(path)
    assert (response.status_code, response.json()["error"]["message"]) == (404, "Not Found")
