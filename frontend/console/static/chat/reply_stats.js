// The line under a chat reply: which workers served it, and how much KV was transferred.

import { html } from "../shared/dom.js";
import { count, dotted, duration, plural } from "../shared/format.js";
import { firstPath, workerTag } from "../shared/components.js";
import { addressOf } from "../requests/selection.js";

/** Each worker stands with its own figures: the first token's, and then each that took over. */
export function replyStats(request) {
  const { ms, tokens } = request;
  const summary = dotted(
    tokens.transferred ? `${plural(tokens.transferred, "token")} moved` : "nothing moved",
    tokens.cached && `${count(tokens.cached)} cached`,
    ms.first_token != null && `first token in ${duration(ms.first_token)}`,
    ms.failover != null && `${duration(ms.failover)} of that lost to a change of worker`,
  );
  const cut = `cut off at ${plural(tokens.generated, "token")}`;
  return html(
    "div.reply-stats",
    firstPath(request),
    html("a", { href: addressOf(request.id) }, "Details"),
    html("p.muted", summary),
    request.handovers.filter((each) => each.at_token > 0 && each.target).map(sequel),
    request.outcome === "length" && html("p.muted", cut),
  );
}

function sequel({ target, at_token: atToken, pause_ms: pauseMs, recomputed_tokens: recomputed }) {
  const figures = dotted(
    `after token ${count(atToken)}`,
    pauseMs != null && `paused ${duration(pauseMs)}`,
    recomputed != null && `${count(recomputed)} recomputed`,
  );
  return html("p.sequel.muted", "handover to ", workerTag(target, "decode"), " ", figures);
}
