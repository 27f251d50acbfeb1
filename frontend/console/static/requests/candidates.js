// The plans that the router compared, cheapest first.

import { html } from "../shared/dom.js";
import { count, duration } from "../shared/format.js";
import { path, table } from "../shared/components.js";

const FIGURES = ["Cached", "Queued", "First token", "Delays others", "Cost"];
const COLUMNS = [["Plan", ".lead"], ...FIGURES.map((title) => [title, ".number"])];

export function candidates({ plan, candidates: all, ms }) {
  if (!plan) return null;
  const isChosen = (candidate) =>
    ["decode", "prefill", "prefix_holder"].every((key) => candidate[key] === plan[key]);
  // A record does not say the router's mode. If the cost equals this sum, the mode was latency.
  const isTime = all.every((each) => Math.abs(each.ttft_ms + each.delay_ms - each.cost) < 0.2);
  const cost = isTime ? duration : (score) => score.toFixed(1);
  return html(
    "div.candidates",
    html("div.spread", html("h3", "Router's candidates"), html("p.muted", verdict(plan, ms))),
    html(
      "div.scroller",
      { tabindex: 0, role: "group", "aria-label": "Router's candidates" },
      table(COLUMNS, all.map((each) => row(each, isChosen(each), cost))),
    ),
  );
}

function verdict(plan, ms) {
  const predicted = ["First token predicted ", html("b", duration(plan.ttft_ms)), " after routing"];
  if (ms.first_token == null) return predicted;
  // The prediction starts when this plan was made, and the measurement at arrival.
  const earlier = [ms.tokenize, ms.pending, ms.route, ms.failover];
  const actualMs = earlier.reduce((left, spentMs) => left - (spentMs ?? 0), ms.first_token);
  return [predicted, "; it took ", html("b", duration(actualMs))];
}

function row(candidate, isChosen, cost) {
  const { prefill, decode, prefix_holder: holder } = candidate;
  const figures = [
    count(candidate.cached_tokens),
    count(candidate.queued_tokens),
    duration(candidate.ttft_ms),
    duration(candidate.delay_ms),
    cost(candidate.cost),
  ];
  const plan = [
    path(prefill, decode),
    isChosen && [" ", html("b.chosen", "chosen")],
    holder && html("div.muted", "prefix from ", html("span.id", holder)),
  ];
  return { attributes: { "aria-current": isChosen || null }, cells: [plan, ...figures] };
}
