// Whether the console can see the cluster, and what to do when it cannot.

import { Lost, hasKey, setKey } from "./api.js";
import { byId, html, render } from "./dom.js";
import { clock } from "./format.js";

const LABELS = { live: "Live", lost: "Reconnecting", locked: "Locked", refused: "Refused" };

export class Connection {
  #lastSeenAt = null;

  constructor({ onKey }) {
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      setKey(byId("admin-key").value.trim());
      event.target.reset();
      onKey();
    });
  }

  get isLive() {
    return document.body.dataset.connection === "live";
  }

  succeeded() {
    this.#lastSeenAt = Date.now() / 1000;
    this.#show("live");
  }

  /** `error` is a `Lost` or a `Refused`. */
  failed(error) {
    const age = this.#lastSeenAt ? ` What you see is from ${clock(this.#lastSeenAt)}.` : "";
    if (error instanceof Lost) {
      this.#show("lost", "Lost the frontend", `${error.message}. Trying again.${age}`);
    } else if (error.status === 401) {
      const wantsApiKey = error.code === "invalid_api_key";
      render(byId("admin-key").labels[0], wantsApiKey ? "API key" : "Admin key");
      render(byId("unlock-hint"), hint(error.code, wantsApiKey ? "--api-key" : "--admin-key"));
      this.#show("locked");
    } else {
      this.#show("refused", "The frontend refused the console", error.message);
    }
  }

  #show(state, headline, explanation) {
    const notice = headline && html("p.notice.bad", html("strong", headline), ": ", explanation);
    render(byId("banner"), notice);
    if (document.body.dataset.connection === state) return;
    document.body.dataset.connection = state;
    render(byId("connection"), LABELS[state]);
    byId("unlock").hidden = state !== "locked";
    if (state === "locked" && document.activeElement === document.body) byId("admin-key").focus();
  }
}

function hint(code, flag) {
  if (code === "admin_key_required") return "That key opens the chat. The rest needs --admin-key.";
  if (hasKey()) return "The frontend refused that key.";
  return `This frontend was started with ${flag}. The key stays in this tab.`;
}
