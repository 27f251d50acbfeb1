// The selected request: where it ran, where its time went, and why it was sent there.

import { Refused, getRequest } from "./api.js";
import { candidates } from "./candidates.js";
import { byId, html, render } from "./dom.js";
import { bytes, count, dotted, duration, plural } from "./format.js";
import { handovers } from "./handovers.js";
import { empty, fact, notice, outcomeTag } from "./parts.js";
import { waterfall } from "./waterfall.js";

export class Detail {
  #element = byId("detail");
  #id = null;
  #isFinal = true;

  constructor() {
    const advice = "Pick one to see where its time went, and what else the router considered.";
    render(this.#element, empty("No request selected", advice));
  }

  select(id) {
    this.#id = id;
    this.#isFinal = false;
    this.refresh();
  }

  /** Fetch the request again, if it can still change. */
  async refresh() {
    if (this.#isFinal) return;
    const id = this.#id;
    const answer = await getRequest(id).catch((error) => error);
    if (id !== this.#id || this.#isFinal) return; // A later answer has overtaken this one.
    if (answer instanceof Error) {
      this.#isFinal = answer instanceof Refused && answer.status === 404;
      render(this.#element, empty("This request cannot be shown", answer.message));
    } else {
      this.#isFinal = answer.outcome !== "running";
      render(this.#element, describe(answer));
    }
  }
}

function describe(request) {
  const { attempts, error, fallback } = request;
  const isRefused = request.outcome === "refused";
  const summary = dotted(
    request.model,
    error && !request.decode_worker && "Reached no worker",
    attempts > 1 && plural(attempts, "attempt"),
  );
  return [
    html(
      "header",
      html("h2", "Request ", html("span.id", request.id)),
      outcomeTag(request.outcome),
      trace(request),
    ),
    html("p.muted", summary),
    error && (isRefused ? notice("warning", "Refused", error) : notice("bad", "Failed", error)),
    fallback && notice("warning", "The decode worker computed the prompt itself", blame(request)),
    // One that was refused, or never put into tokens, has nothing to count or to draw.
    !isRefused && request.tokens.prompt > 0 && [facts(request), waterfall(request)],
    handovers(request),
    candidates(request),
  ];
}

/** A fallback's reason calls the peer "it", so the peer is named just before. */
function blame({ fallback, prefill_worker: prefill, plan }) {
  const peer = prefill ? `prefill worker ${prefill}` : `peer ${plan?.prefix_holder ?? "worker"}`;
  return `${peer} did not deliver (${fallback})`;
}

function facts(request) {
  const { ms, tokens, transport, restored_tokens: restored } = request;
  const moved = dotted(bytes(request.transferred_bytes), transport);
  return html(
    "dl.facts",
    fact("First token", duration(ms.first_token), `${duration(ms.total)} in all`),
    fact(
      "Prompt tokens",
      count(tokens.prompt),
      dotted(`${count(tokens.cached)} cached`, restored && `${count(restored)} restored`),
    ),
    fact("Moved as KV", count(tokens.transferred), tokens.transferred ? moved : "nothing moved"),
    fact("Generated", count(tokens.generated), pace(ms, tokens.generated)),
  );
}

function pace({ first_token: firstMs, total: totalMs }, generated) {
  const gapMs = (totalMs - firstMs) / (generated - 1);
  return generated > 1 && gapMs > 0 && `${duration(gapMs)} apart`;
}

function trace({ trace_id: id, trace_url: url }) {
  // Any other scheme, such as javascript:, could run code here.
  if (/^https?:\/\//i.test(url ?? "")) {
    const link = { href: url, target: "_blank", rel: "noopener noreferrer" };
    return html("a.trace", link, "Open trace");
  }
  return id && html("span.trace.muted", "trace ", html("span.id", id));
}
