// Small components that several panels share.

import { html } from "./dom.js";
import { UNKNOWN } from "./format.js";

const OUTCOMES = {
  running: "Running",
  stop: "Done",
  length: "At limit",
  cancelled: "Cancelled",
  refused: "Refused",
  error: "Failed",
  unknown: "Unknown",
};

export const empty = (headline, advice) =>
  html("div.empty", html("strong", headline), html("p", advice));

export const notice = (tone, name, text) =>
  html(`p.notice.${tone}`, html("strong", name), ": ", text);

/** A name, its value and a remark, for a `dl`. */
export const fact = (name, value, remark) =>
  html("div", html("dt", name), html("dd.value", value), remark && html("dd.remark", remark));

export const workerTag = (id, role) =>
  html("span.tag", { "data-role": role, title: `${role} worker` }, id);

export const outcomeTag = (outcome) =>
  html("span.outcome", { "data-outcome": outcome }, OUTCOMES[outcome] ?? outcome);

/** The workers that serve a request, in the order in which it reaches them. */
export function path(prefill, decode) {
  if (!decode) return html("span.muted", UNKNOWN);
  const handoff = prefill && [workerTag(prefill, "prefill"), html("span.arrow.muted", "→")];
  return html("span.path", handoff, workerTag(decode, "decode"));
}

const mark = (title, ...content) => html("span.warning", { title }, content);

/** The workers behind the first token. After a fallback, the prefill worker is struck out. */
export function firstPath(request, ...more) {
  const { prefill_worker: prefill, fallback, handovers } = request;
  const decode = handovers.find((each) => each.at_token > 0)?.source ?? request.decode_worker;
  return html(
    fallback ? "span.taken.fell-back" : "span.taken",
    path(prefill, decode),
    fallback && mark("The decode worker computed the prompt itself", "fallback"),
    more,
  );
}

/** As `firstPath`, with any worker that has the request since. */
export function pathTaken(request) {
  const { decode_worker: last, handovers } = request;
  if (!handovers.length) return firstPath(request);
  const hasMovedOn = handovers.some((each) => each.at_token > 0 && each.target);
  const sequel = hasMovedOn && [" to ", workerTag(last, "decode")];
  return firstPath(request, mark(`It began on ${handovers[0].source}`, "handover", sequel));
}

/**
 * A column is its title, and perhaps its cells' classes. A row has `cells`, and perhaps
 * `attributes`. Each cell carries its title, to show where the table is too narrow for a head.
 */
export function table(columns, rows) {
  const title = ([text, classes = ""]) => html(`th${classes}`, { scope: "col" }, text);
  const cell = (content, place) => {
    const [text, classes = ""] = columns[place];
    return html(`td${classes}`, { "data-title": text }, content);
  };
  const row = ({ attributes = {}, cells }) => html("tr", attributes, cells.map(cell));
  return html("table", html("thead", html("tr", columns.map(title))), html("tbody", rows.map(row)));
}
