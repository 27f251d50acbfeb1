// A model's versions. Several serve one name while its workers are being replaced.

import { html } from "../shared/dom.js";
import { UNKNOWN, plural } from "../shared/format.js";

const NUM_COLOURS = 3;

/** `all` are the model's versions, oldest first. Where there are several, each has a colour. */
function versionTag(version, all) {
  const place = all.length > 1 ? all.findIndex((each) => each.version === version) : -1;
  const colour = place < 0 ? null : place % NUM_COLOURS;
  return html("span.tag.version", { "data-colour": colour }, version ?? UNKNOWN);
}

/** A digest is shortened. An outside engine's name for its weights is not. */
function weightsTag(weights) {
  const text = /^[0-9a-f]{16,}$/.test(weights) ? weights.slice(0, 8) : weights;
  return html("span.weights", { title: weights }, text);
}

/** For a worker's card, or a line of the list below. */
export const identity = ({ version, weights }, all) => [
  html("span", "version ", versionTag(version, all)),
  " ",
  html("span", "weights ", weightsTag(weights)),
];

export function versionsNotice(all) {
  if (all.length < 2) return null;
  const numReady = all.filter((each) => each.ready).length;
  const headline =
    numReady > 1 ? `${numReady} versions serve this name` : `This name has ${all.length} versions`;
  const line = (each) =>
    html(
      "li.identity",
      identity(each, all),
      " ",
      html("span", plural(each.workers, "worker"), !each.ready && ", taking no new requests"),
    );
  return html(
    "div.notice.warning.versions",
    html("p", html("strong", headline), ": each reply comes wholly from one of them."),
    html("ul", all.map(line)),
  );
}
