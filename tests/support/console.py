"""Helpers for the browser tests of the console."""

import os
from contextlib import contextmanager

from support.processes import started

MARKUP = "<img src=x onerror=alert(1)><em>hi</em>"
PAIRED, ALONE = "paired", MARKUP  # The models' names. The first has a prefill worker.

# Finds texts that are clipped horizontally by the page or an enclosing element, or are invisible.
_CUT_TEXTS = """root => [...root.querySelectorAll("td, dd, span.number, .tag, .id")].filter(e => {
    const range = new Range();
    range.selectNodeContents(e);
    const { left, right, width } = range.getBoundingClientRect();
    for (let box = e.parentElement; box; box = box.parentElement) {
        const edges = box.getBoundingClientRect();
        if (!width || left < edges.left - 1 || right > edges.right + 1) return true;
    }
}).map(e => e.textContent)"""


@contextmanager
def frontend(folder, *flags, port=0, **options):
    with started("frontend", "--discovery-dir", folder, "--port", port, *flags, **options) as it:
        yield it, it.await_log(r"listening on (http://[^,\s]+)")[1]


def amend_answers(page, pattern, change):
    """Rewrites the frontend's JSON responses, to show states that a healthy cluster never has."""
    page.route(pattern, lambda route: route.fulfill(json=change(route.fetch().json())))


def refuse(page, pattern, status, message):
    body = {"error": {"message": message}}
    page.route(pattern, lambda route: route.fulfill(status=status, json=body))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def complete(cluster):
    """Sends a request from outside the browser. Its prompt is new, so it is disaggregated."""
    body = {"model": PAIRED, "prompt": os.urandom(40).hex(), "max_tokens": 4, "ignore_eos": True}
    return cluster.http.post("/v1/completions", json=body).headers["x-request-id"]


def cut_texts(page, selector):
    return page.locator(selector).evaluate(_CUT_TEXTS)
