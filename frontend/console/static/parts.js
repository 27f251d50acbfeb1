// Small pieces that several panels draw alike.

import { html } from "./dom.js";
import { UNKNOWN } from "./format.js";

const OUTCOMES = {
  running: "Running",
  stop: "Done",
  length: "At limit",
  cancelled: "Cancelled",
  refused: "Refused",
  error: "Failed",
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

/** The path that a request took. After a fallback, its prefill worker is struck out. */
export function pathTaken({ prefill_worker: prefill, decode_worker: decode, fallback, handovers }) {
  const mark = (text, title) => html("span.warning", { title }, text);
  return html(
    fallback ? "span.taken.fell-back" : "span.taken",
    path(prefill, decode),
    fallback && mark("fallback", "The decode worker computed the prompt itself"),
    handovers.length > 0 && mark("handover", `It began on ${handovers[0].source}`),
  );
}

/** A table's head. A column is its title, and perhaps the selector for its cell. */
export function head(...columns) {
  const cell = ([title, selector = "th"]) => html(selector, { scope: "col" }, title);
  return html("thead", html("tr", columns.map(cell)));
}
