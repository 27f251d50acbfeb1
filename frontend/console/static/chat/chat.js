// The chat panel. A message that fails, or is stopped before any answer, returns to the input box.
// The conversation is kept only in the page, and reasoning is shown but not sent back.

import { Lost, getRequest, hasKey } from "../shared/api.js";
import { ask } from "./conversation.js";
import { byId, html, render } from "../shared/dom.js";
import { plural } from "../shared/format.js";
import { notice } from "../shared/components.js";
import { replyStats } from "./reply_stats.js";
import { Reply } from "./reply.js";

const MAX_TURNS = 20;

export class Chat {
  #transcript = byId("transcript");
  #box = byId("message");
  #models = [];
  #turns = []; // Each has its `element`, and `messages` while later turns send it again.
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
      this.#send();
    });
    byId("send").addEventListener("click", (event) => {
      // Ignore a double click's second click, which would resend a message that failed at once.
      if (event.detail > 1) event.preventDefault();
    });
    byId("stop").addEventListener("click", () => this.#stopper?.abort());
    byId("composer").addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing) this.#stopper?.abort();
    });
    this.#box.addEventListener("keydown", (event) => {
      if (event.isComposing || event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      if (!event.repeat) this.#send();
    });
    byId("new-chat").addEventListener("click", () => {
      this.#stopper?.abort();
      this.#keepLast(0);
      this.#box.focus();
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
    const typed = this.#box.value;
    const question = { role: "user", content: typed.trim() };
    if (!question.content || this.#stopper) return;
    this.#box.value = "";

    const reply = new Reply();
    const turn = { element: html("div.turn", html("p.question", question.content), reply.element) };
    this.#turns.push(turn);
    this.#keepLast(MAX_TURNS);
    this.#transcript.append(turn.element);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;

    const { id, remark, hasFailed } = await this.#stream(question, reply);
    if (!this.#turns.includes(turn)) return; // A new chat has begun.
    // A question without an answer is not sent again: many templates demand that roles alternate.
    if (reply.answer && !hasFailed) {
      turn.messages = [question, { role: "assistant", content: reply.answer }];
    } else if (remark) {
      this.#box.value = [typed, this.#box.value].filter(Boolean).join("\n\n");
    }
    this.#following(() => reply.end(remark));
    if (hasFailed) this.#transcript.scrollTop = this.#transcript.scrollHeight;
    if (!id) return;
    const request = await getRequest(id).catch(() => null); // Null without the admin key.
    if (!request) return;
    this.#following(() => reply.element.append(replyStats(request)));
    this.#onReply(id);
  }

  /** Write the answer into `reply`. Gives the request's id, and a remark if it ended early. */
  async #stream(question, reply) {
    const { signal } = this.#setStopper(new AbortController());
    const model = this.#models.find(({ id }) => id === byId("model").value);
    const earlier = this.#turns.filter((turn) => turn.messages);
    let started = null;
    try {
      started = await ask(model, earlier, question, signal);
      this.#forget(earlier.slice(0, started.numLeftOut), reply);
      for await (const choice of started.choices) this.#following(() => reply.add(choice));
      return { id: started.id };
    } catch (error) {
      const remark = signal.aborted ? html("p.muted", "Stopped") : explain(error);
      return { id: started?.id, remark, hasFailed: !signal.aborted };
    } finally {
      this.#setStopper(null);
    }
  }

  /** Stop is a separate button, so that a double click on Send cannot hit it. */
  #setStopper(stopper) {
    if (document.activeElement === byId("stop")) byId("send").focus();
    byId("stop").hidden = !stopper;
    byId("send").setAttribute("aria-disabled", Boolean(stopper));
    return (this.#stopper = stopper);
  }

  #forget(turns, reply) {
    if (!turns.length) return;
    for (const turn of turns) {
      turn.messages = null;
      turn.element.classList.add("forgotten");
    }
    const text = `The context is full, so the model has forgotten ${plural(turns.length, "turn")}.`;
    this.#following(() => reply.element.prepend(html("p.remark", text)));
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
  const advice = `${hasKey() ? "the key was refused; " : ""}enter this frontend's key above`;
  const headline = error instanceof Lost ? "Lost the frontend" : "Failed";
  return notice("bad", headline, error.status === 401 ? advice : error.message);
}
