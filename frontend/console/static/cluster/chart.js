// A bar chart with one bar per second. A line would suggest values for seconds with no requests.

import { html, svg } from "../shared/dom.js";
import { duration } from "../shared/format.js";
import { roundUp } from "../shared/scale.js";

const HEIGHT = 100;
const COLUMN_WIDTH = 0.76;
const LEAST_HEIGHT = 1.5; // So that a small value does not look like zero.

/**
 * Each of `series` is a `name`, a `look` and `values`, one a second and oldest first; later ones
 * are drawn in front. The drawing stretches to fit, so its labels are HTML, which does not.
 */
export function chart(title, role, format, series) {
  const seconds = series[0].values.length;
  const peak = Math.max(0, ...series.flatMap(({ values }) => values.filter(Boolean)));
  const top = 2 * roundUp(peak / 2); // The middle line is round too.
  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${seconds} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title}: ${peak ? `at most ${format(peak)}` : "no traffic"}`,
    },
    series.map(({ look, values }) => svg(`path.${look}`, { d: columns(values, top) })),
  );
  const legend = series.map(({ name, look }) => html(`li.${look}`, name)).reverse();
  const labels = peak ? [top, top / 2, 0].map((value) => (value ? format(value) : "0")) : [];
  return html(
    "figure.chart",
    { "data-role": role },
    html("figcaption", title, series.length > 1 && html("ul.legend", legend)),
    html("div.y-axis", { "aria-hidden": true }, labels.map((label) => html("span", label))),
    html("div.plot", drawing, !peak && html("p", "No traffic")),
    html("div.x-axis", html("span", `${duration(seconds * 1000)} ago`), html("span", "now")),
  );
}

function columns(values, top) {
  const column = (value, second) => {
    const height = Math.max(LEAST_HEIGHT, (HEIGHT * value) / top).toFixed(1);
    return `M${second} ${HEIGHT}v-${height}h${COLUMN_WIDTH}v${height}z`;
  };
  return values.map((value, second) => (value ? column(value, second) : "")).join("");
}
