// The list of recent requests.

import { byId, html, render } from "./dom.js";
import { UNKNOWN, clock, count, duration } from "./format.js";
import { empty, head, outcomeTag, pathTaken } from "./parts.js";
import { addressOf } from "./selection.js";

const canHover = matchMedia("(hover: hover)");

export class RequestList {
  #element = byId("requests");
  #requests = null;
  #selectedId = null;

  constructor() {
    this.#element.addEventListener("keydown", (event) => this.#move(event));
    this.#element.addEventListener("click", ({ target }) => {
      if (!target.closest("a")) target.closest("tr")?.querySelector("a")?.click();
    });
  }

  show(latest) {
    const isHeld = this.#requests?.length > 0 && this.#isInUse();
    const isBehind = isHeld && latest[0]?.id !== this.#requests[0].id;
    const updated = (request) => latest.find(({ id }) => id === request.id) ?? request;
    this.#requests = isHeld ? this.#requests.map(updated) : latest;
    render(byId("held"), isBehind && "New ones wait until you leave the list");
    this.#draw();
  }

  select(id) {
    this.#selectedId = id;
    if (this.#requests) this.#draw();
  }

  /** Under load, a row would be gone before anyone could pick it. */
  #isInUse() {
    const isPointedAt = canHover.matches && this.#element.matches(":hover");
    return isPointedAt || this.#element.querySelector(":focus-visible") !== null;
  }

  #move(event) {
    const links = [...this.#element.querySelectorAll("a")];
    const place = links.indexOf(event.target);
    const places = { ArrowUp: place - 1, ArrowDown: place + 1, Home: 0, End: links.length - 1 };
    if (!(event.key in places)) return;
    event.preventDefault();
    links[places[event.key]]?.focus();
    links[places[event.key]]?.click();
  }

  #draw() {
    const requests = this.#requests;
    if (!requests.length) {
      render(this.#element, empty("No requests yet", "Send one from the chat, or to the API."));
      return;
    }
    // The list is one stop for Tab. Arrows move within it.
    const selected = requests.find(({ id }) => id === this.#selectedId);
    const stop = selected ?? requests[0];
    const rows = requests.map((each) => row(each, each === selected, each === stop));
    const columns = head(
      ["Time"],
      ["Workers"],
      ["Tokens in / out", "th.number.optional"],
      ["First token", "th.number"],
      ["Outcome"],
    );
    render(this.#element, html("table", columns, html("tbody", rows)));
  }
}

function row(request, isSelected, isTabStop) {
  const { id, tokens } = request;
  const time = clock(request.received_at);
  const wasTurnedAway = Boolean(request.error) && !request.decode_worker;
  const inAndOut = `${count(tokens.prompt)} / ${count(tokens.generated)}`;
  const link = {
    href: addressOf(id),
    tabindex: isTabStop ? 0 : -1,
    "aria-label": `${time}, request ${id.slice(0, 8)}`,
  };
  return html(
    "tr",
    { "data-key": id, "aria-current": isSelected || null },
    html("td", html("a", link, time)),
    html("td", wasTurnedAway ? html("span.muted", "no worker") : pathTaken(request)),
    html("td.number.optional", tokens.prompt ? inAndOut : UNKNOWN),
    html("td.number", duration(request.ms.first_token)),
    html("td", outcomeTag(request.outcome)),
  );
}
