// The charts of recent traffic.

import { chart } from "./chart.js";
import { byId, render } from "../shared/dom.js";
import { compact, duration } from "../shared/format.js";

export function showCharts(samples) {
  const series = (name, look, read) => ({ name, look, values: samples.map(read) });
  const latency = (key) => [
    series("worst", "faint", (sample) => sample[key]?.max),
    series("mean", "strong", (sample) => sample[key]?.mean),
  ];
  const prompts = [
    series("cached", "faint", (sample) => sample.prompt_tokens), // Drawn behind the next series.
    series("computed", "strong", (sample) => sample.prompt_tokens - sample.cached_tokens),
  ];
  const replies = [series("generated", "strong", (sample) => sample.generated_tokens)];
  render(
    byId("charts"),
    chart("Prompt tokens/s", "prefill", compact, prompts),
    chart("Generated tokens/s", "decode", compact, replies),
    chart("Time to first token", "prefill", duration, latency("ttft_ms")),
    chart("Time between tokens", "decode", duration, latency("itl_ms")),
  );
}
