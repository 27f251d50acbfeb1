"""The console's chat, when things do not go smoothly."""

import random

import pytest
from playwright.sync_api import expect

from support.console import ALONE, PAIRED, say
from support.programs.browser import fix_reply_length

pytestmark = pytest.mark.slow

CONTEXT = 1024  # The tiny model's. The chat keeps a quarter of it for the reply.


def text_of(cluster, num_tokens, seed=0):
    """A message of about that length."""
    words = random.Random(seed).randbytes(CONTEXT).hex()
    body = {"model": PAIRED, "prompt": words}
    tokens = cluster.http.post("/tokenize", json=body).json()["tokens"][:num_tokens]
    body = {"model": PAIRED, "tokens": tokens}
    return cluster.http.post("/detokenize", json=body).json()["prompt"]


def questions(body):
    return [each["content"] for each in body["messages"] if each["role"] == "user"]


def test_a_full_context_drops_the_oldest_turns_and_says_so(tab, cluster):
    page, texts = tab.page, [text_of(cluster, 400, seed) for seed in range(4)]
    bodies = fix_reply_length(page, 4)
    for count, text in enumerate(texts, 1):
        say(page, text)
        expect(page.locator(".reply-stats")).to_have_count(count)
    assert questions(bodies[-1]) == texts[2:]
    expect(page.locator(".forgotten .question")).to_have_text(texts[:2])
    expect(page.locator(".reply").last).to_contain_text("The context is full")


def test_a_message_that_cannot_fit_comes_back_and_costs_no_earlier_turn(tab, cluster):
    page, bodies = tab.page, fix_reply_length(tab.page, 4)
    say(page, "hello")
    expect(page.locator(".reply-stats")).to_have_count(1)
    say(page, too_long := text_of(cluster, CONTEXT + 50))
    expect(page.locator(".reply .notice")).to_contain_text(f"this model takes {CONTEXT}")
    expect(page.get_by_label("Message")).to_have_value(too_long)
    say(page, "and then?")
    expect(page.locator(".reply-stats")).to_have_count(2)
    assert questions(bodies[-1]) == ["hello", "and then?"]


def test_a_long_message_gets_a_reply_in_the_room_that_it_leaves(tab, cluster):
    say(tab.page, text_of(cluster, CONTEXT - 60))
    expect(tab.page.locator(".reply-stats")).to_be_visible()
    expect(tab.page.locator(".reply .notice")).to_have_count(0)


def test_a_double_click_on_send_sends_once_and_stops_nothing(tab):
    page, bodies = tab.page, fix_reply_length(tab.page, 40)
    page.get_by_label("Model").select_option(ALONE)
    page.get_by_label("Message").fill("go on")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".reply-stats")).to_contain_text("cut off at 40 tokens")
    assert len(bodies) == 1


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_failed_message_comes_back_before_what_was_typed_since(tab, has_begun):
    page, box, routes = tab.page, tab.page.get_by_label("Message"), []
    with page.expect_request("**/v1/chat/completions"):
        page.route("**/v1/chat/completions", lambda route: routes.append(route))
        say(page, "first\nline")
    box.fill("second")
    if has_begun:
        begun = 'data: {"choices": [{"delta": {"content": "Well"}}]}\n\n'
        routes[0].fulfill(body=begun + 'data: {"error": {"message": "no worker"}}\n\n')
    else:
        routes[0].abort()
    expect(box).to_have_value("first\nline\n\nsecond")

    bodies = fix_reply_length(page, 4)
    box.press("Enter")
    expect(page.locator(".reply-stats")).to_be_visible()
    assert questions(bodies[0]) == ["first\nline\n\nsecond"]


def test_reasoning_is_shown_apart_from_the_answer(tab):
    page = tab.page
    fix_reply_length(page, 30)
    say(page, "? why")
    expect(page.locator(".reasoning p")).to_be_visible()
    expect(page.locator(".reply")).to_contain_text("reached its limit before it answered")
    expect(page.locator(".reply .text")).to_be_empty()
