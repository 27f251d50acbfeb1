// A request's changes of decode worker.

import { html } from "../shared/dom.js";
import { count, duration } from "../shared/format.js";
import { path, table } from "../shared/components.js";

const CAUSES = { lost: "Worker lost", moved: "Drain or new role" };
const COLUMNS = [
  ["Why", ".lead"],
  ["From"],
  ["To"],
  ["At token", ".number"],
  ["Pause", ".number"],
  ["Recomputed", ".number"],
];

export function handovers({ handovers: all, ms }) {
  if (!all.length) return null;
  const early = ms.failover != null && [
    html("b", duration(ms.failover)),
    " lost before the first token, with no reply yet to pause",
  ];
  return html(
    "div.handovers",
    html("div.spread", html("h3", "Handovers"), html("p.muted", early)),
    html("div.scroller", table(COLUMNS, all.map(row))),
  );
}

const row = (handover) => ({
  cells: [
    CAUSES[handover.cause] ?? handover.cause,
    path(null, handover.source),
    path(null, handover.target),
    count(handover.at_token),
    duration(handover.pause_ms),
    count(handover.recomputed_tokens),
  ],
});
