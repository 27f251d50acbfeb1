// A request's changes of decode worker.

import { html } from "./dom.js";
import { count, duration } from "./format.js";
import { head, path } from "./parts.js";

const CAUSES = { lost: "Worker lost", moved: "Drain or new role" };

export function handovers({ handovers: all }) {
  if (!all.length) return null;
  const columns = head(
    ["Why"],
    ["From"],
    ["To"],
    ["At token", "th.number"],
    ["Pause", "th.number"],
    ["Recomputed", "th.number"],
  );
  const table = html("table", columns, html("tbody", all.map(row)));
  return html("div.handovers", html("h3", "Handovers"), html("div.scroller", table));
}

function row(handover) {
  return html(
    "tr",
    html("td", CAUSES[handover.cause] ?? handover.cause),
    html("td", path(null, handover.source)),
    html("td", path(null, handover.target)),
    html("td.number", count(handover.at_token)),
    html("td.number", duration(handover.pause_ms)),
    html("td.number", count(handover.recomputed_tokens)),
  );
}
