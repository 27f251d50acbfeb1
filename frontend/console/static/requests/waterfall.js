// A request's stages on a timeline, with a lane for each process.

import { html } from "../shared/dom.js";
import { duration, plural } from "../shared/format.js";
import { ticks } from "../shared/scale.js";

// The most of the line that may come after the first token, or the last pause. Decoding often takes
// a hundred times longer than all that precedes it, which would be left no room.
const TAIL_SHARE = 0.2;
const PLACES = ["frontend", "prefill", "decode"]; // Lanes come in this order, and then any others.

export function waterfall({ stages, ms, tokens }) {
  if (!stages.length) return null;
  const endMs = Math.max(...stages.map(endOf), ms.first_token ?? 0) || 1;
  const pauses = stages.filter(({ name }) => name === "pause");
  const lastEventMs = Math.max(ms.first_token || endMs, ...pauses.map(endOf));
  const spanMs = Math.min(endMs, lastEventMs / (1 - TAIL_SHARE));
  const percentAt = (atMs) => 100 * Math.min(1, Math.max(0, atMs / spanMs));
  const at = (atMs) => ({ style: `left: ${percentAt(atMs)}%` });
  const firstToken = () => ms.first_token != null && html("span.first-token", at(ms.first_token));

  const row = (stage) => {
    const [left, right] = [percentAt(stage.start_ms), percentAt(endOf(stage))];
    const bar = html(endOf(stage) > spanMs ? "span.bar.cut" : "span.bar", {
      style: `left: ${left}%; width: ${right - left}%`,
      title: `from ${duration(stage.start_ms)} to ${duration(endOf(stage))}`,
    });
    return html(
      "li",
      { "data-stage": stage.name },
      html("span", stage.name),
      html("span.track", bar, firstToken()),
      html("span.number", duration(stage.duration_ms)),
    );
  };

  const lane = (where) =>
    html(
      "div.lane",
      { "data-role": where },
      html("h4", where),
      html("ol", stages.filter((stage) => stage.where === where).map(row)),
    );

  const places = new Set([...PLACES, ...stages.map((stage) => stage.where)]);
  const lanes = [...places].filter((where) => stages.some((stage) => stage.where === where));
  const marks = ticks(spanMs, 4).map((atMs) => html("span", at(atMs), atMs ? duration(atMs) : "0"));
  const note = [
    ms.first_token != null && "The dashed line is the first token.",
    endMs > spanMs && `The reply of ${plural(tokens.generated, "token")} runs off the scale.`,
  ];
  return html(
    "div.waterfall",
    html("div.spread", html("h3", "Timeline"), html("p.muted", note.filter(Boolean).join(" "))),
    lanes.map(lane),
    html("div.ruler", { "aria-hidden": true }, html("div", marks)),
  );
}

const endOf = (stage) => stage.start_ms + stage.duration_ms;
