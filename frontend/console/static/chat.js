// A conversation with the served model.

import { Lost, getRequest, startChat } from "./api.js";
import { byId, html, render } from "./dom.js";
import { receipt } from "./receipt.js";

const MAX_TURNS = 20;
const MAX_REPLY_TOKENS = 512;
const TEMPERATURE = 0.3; // At the API's default of 1, a small model rambles.

export class Chat {
  #transcript = byId("transcript");
  #models = [];
  #turns = []; // Each has its `element`, and the `messages` that later turns send again.
  #stopper = null; // Set while a reply streams.
  #heightPx = 0; // Of the transcript's box, before its latest change of size.
  #onReply;

  constructor({ onReply }) {
    this.#onReply = onReply;
    // The box is as tall as the panels beside it, which shrink when a worker is lost.
    new ResizeObserver(() => {
      this.#following(() => (this.#heightPx = this.#transcript.clientHeight));
    }).observe(this.#transcript);
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#stopper) this.#stopper.abort();
      else this.#send();
    });
    byId("message").addEventListener("keydown", (event) => {
      if (event.isComposing) return;
      if (event.key === "Escape") this.#stopper?.abort();
      if (event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      if (!this.#stopper) this.#send();
    });
    byId("new-chat").addEventListener("click", () => {
      this.#stopper?.abort();
      this.#keepLast(0);
      byId("message").focus();
    });
  }

  /** Take the entries of `/v1/models`. */
  offer(models) {
    this.#models = models;
    const picker = byId("model");
    const picked = picker.value;
    render(picker, models.map(({ id }) => html("option", { "data-key": id, value: id }, id)));
    if (picker.value !== picked && models.some(({ id }) => id === picked)) picker.value = picked;
    picker.hidden = models.length < 2;
  }

  async #send() {
    const content = byId("message").value.trim();
    if (!content) return;
    byId("message").value = "";
    const question = { role: "user", content };
    const messages = [...this.#turns.flatMap((turn) => turn.messages), question];

    const text = new Text();
    const reply = html("div.reply", { "aria-busy": true }, html("p.text", text));
    const turn = { element: html("div.turn", html("p.question", content), reply), messages: [] };
    this.#turns.push(turn);
    this.#keepLast(MAX_TURNS);
    this.#transcript.append(turn.element);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;

    const { id, remark, hasFailed } = await this.#stream(messages, text);
    // A question without an answer is not sent again: many templates demand that roles alternate.
    if (text.data) turn.messages = [question, { role: "assistant", content: text.data }];
    reply.removeAttribute("aria-busy");
    if (remark) this.#following(() => reply.append(remark));
    if (hasFailed) this.#transcript.scrollTop = this.#transcript.scrollHeight;
    if (!id) return;
    const request = await getRequest(id).catch(() => null); // Without the admin key, none.
    if (!request) return;
    this.#following(() => reply.append(receipt(request)));
    this.#onReply(id);
  }

  /** Write the reply into `text`. Gives the request's id, and a remark if it ended early. */
  async #stream(messages, text) {
    const { signal } = (this.#stopper = new AbortController());
    render(byId("send"), "Stop");
    let reply = null;
    try {
      reply = await startChat({ ...this.#parameters(), messages }, signal);
      for await (const piece of reply.pieces) this.#following(() => text.appendData(piece));
      return { id: reply.id };
    } catch (error) {
      const remark = signal.aborted ? html("p.muted", "Stopped") : explain(error);
      return { id: reply?.id, remark, hasFailed: !signal.aborted };
    } finally {
      this.#stopper = null;
      render(byId("send"), "Send");
    }
  }

  #parameters() {
    const model = this.#models.find(({ id }) => id === byId("model").value);
    // The limit counts against the context, so a small model gets a small one.
    const roomTokens = Math.ceil((model?.max_model_len ?? Infinity) / 4);
    const maxTokens = Math.min(MAX_REPLY_TOKENS, roomTokens);
    return { model: model?.id, max_tokens: maxTokens, temperature: TEMPERATURE };
  }

  #keepLast(count) {
    while (this.#turns.length > count) this.#turns.shift().element.remove();
    byId("invitation").hidden = this.#turns.length > 0;
  }

  /** Make a change, and keep the end in view unless the reader has scrolled away from it. */
  #following(change) {
    const box = this.#transcript;
    const heightPx = Math.max(box.clientHeight, this.#heightPx);
    const wasAtEnd = box.scrollHeight - box.scrollTop - heightPx < 24;
    change();
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
  }
}

function explain(error) {
  const headline = error instanceof Lost ? "Lost the frontend" : "Failed";
  const reason = error.status === 401 ? "enter this frontend's key above" : error.message;
  return html("p.notice.bad", html("strong", headline), ": ", reason);
}
