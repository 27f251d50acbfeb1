// The list of recent requests. The arrows, Home and End select a row, Enter goes to its details,
// and Esc clears the selection.

import { getRequest } from "../shared/api.js";
import { byId, html, render } from "../shared/dom.js";
import { UNKNOWN, clock, count, duration } from "../shared/format.js";
import { empty, outcomeTag, pathTaken, table } from "../shared/components.js";
import { addressOf, opensElsewhere } from "./selection.js";

const COLUMNS = [
  ["Time"],
  ["Workers"],
  ["Tokens in / out", ".number"],
  ["First token", ".number"],
  ["Outcome"],
];

const canHover = matchMedia("(hover: hover)");

export class RequestList {
  #element = byId("requests");
  #requests = null;
  #selectedId = null;
  #onPick;

  /** `onPick` takes the id of a row that the arrows reach, and `onTap` that of a clicked one. */
  constructor({ onPick, onTap }) {
    this.#onPick = onPick;
    this.#element.addEventListener("keydown", (event) => this.#move(event));
    this.#element.addEventListener("click", (event) => {
      const id = event.target.closest("tbody tr")?.dataset.key;
      // A click with a count of zero comes from the keyboard, and follows the row's link.
      if (!id || !event.detail || opensElsewhere(event)) return;
      event.preventDefault();
      if (event.detail === 1) onTap(id);
    });
  }

  async show(latest) {
    const isHeld = this.#requests?.length > 0 && this.#isInUse();
    const isBehind = isHeld && latest[0]?.id !== this.#requests[0].id;
    const updated = (request) => latest.find(({ id }) => id === request.id) ?? lookUp(request);
    this.#requests = isHeld ? await Promise.all(this.#requests.map(updated)) : latest;
    render(byId("held"), isBehind && "New ones wait until you leave the list");
    this.#draw();
  }

  /** A reply's id, such as `chatcmpl-…`, names its request too. */
  select(id) {
    this.#selectedId = id?.replace(/^[a-z]+[-_]/, "");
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
    const link = links[places[event.key]];
    link?.focus();
    if (link) this.#onPick(link.closest("tr").dataset.key);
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
    render(this.#element, table(COLUMNS, rows));
  }
}

/** A held row that newer requests have pushed out of the latest may have ended since. */
async function lookUp(request) {
  if (request.outcome !== "running") return request;
  const unknown = { ...request, outcome: "unknown" }; // The frontend has forgotten it.
  return getRequest(request.id).catch((error) => (error.status === 404 ? unknown : request));
}

function row(request, isSelected, isTabStop) {
  const { id, tokens } = request;
  const time = clock(request.received_at);
  const wasTurnedAway = Boolean(request.error) && !request.decode_worker;
  const link = {
    href: addressOf(id),
    tabindex: isTabStop ? 0 : -1,
    "aria-label": `${time}, request ${id.slice(0, 8)}`,
  };
  return {
    attributes: { "data-key": id, "aria-current": isSelected || null },
    cells: [
      html("a", link, time),
      wasTurnedAway ? html("span.muted", "no worker") : pathTaken(request),
      tokens.prompt ? `${count(tokens.prompt)} / ${count(tokens.generated)}` : UNKNOWN,
      duration(request.ms.first_token),
      outcomeTag(request.outcome),
    ],
  };
}
