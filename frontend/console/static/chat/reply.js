// A reply in the chat, as it is written.

import { html } from "../shared/dom.js";

export class Reply {
  #answer = new Text();
  #reasoning = new Text();
  #thoughts = html(
    "details.reasoning",
    { open: "", hidden: "" },
    html("summary", "Reasoning"),
    html("p", this.#reasoning),
  );
  #finishReason = null;
  element = html("div.reply", { "aria-busy": true }, this.#thoughts, html("p.text", this.#answer));

  get answer() {
    return this.#answer.data;
  }

  /** Take a choice of a streamed chunk. */
  add({ delta, finish_reason: finishReason }) {
    this.#reasoning.appendData(delta.reasoning_content ?? "");
    this.#answer.appendData(delta.content ?? "");
    this.#thoughts.hidden = !this.#reasoning.data.trim();
    this.#finishReason = finishReason;
  }

  /** `remark` says why it ended early, if it did. */
  end(remark) {
    this.element.removeAttribute("aria-busy");
    if (remark) this.element.append(remark);
    else if (!this.answer.trim()) this.element.append(html("p.muted", this.#explainSilence()));
  }

  #explainSilence() {
    const isCut = this.#finishReason === "length";
    return isCut ? "It reached its limit before it answered." : "The model gave no answer.";
  }
}
