// The banner for a frontend that is unreachable or needs a key. While it is unreachable, the
// panels turn grey and keep their last figures.

import { Lost, hasKey, isCurrentKey, setKey } from "./shared/api.js";
import { byId, html, render } from "./shared/dom.js";
import { clock } from "./shared/format.js";
import { notice } from "./shared/components.js";

const LABELS = { live: "Live", lost: "Reconnecting", locked: "Locked", refused: "Refused" };

export class Connection {
  #lastSeenAt = null;

  constructor({ onKey }) {
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      setKey(byId("admin-key").value.trim());
      byId("admin-key").select(); // If it is wrong, typing replaces it.
      showHint(html("p.muted", "Checking the key…"));
      onKey();
    });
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
      if (!isCurrentKey(error.key)) return; // The user's newer key has not been tried yet.
      const wantsApiKey = error.code === "invalid_api_key";
      render(byId("admin-key").labels[0], wantsApiKey ? "API key" : "Admin key");
      showHint(hint(error.code, wantsApiKey ? "--api-key" : "--admin-key"));
      this.#show("locked");
    } else {
      this.#show("refused", "The frontend refused the console", error.message);
    }
  }

  #show(state, headline, explanation) {
    render(byId("banner"), headline && notice("bad", headline, explanation));
    if (document.body.dataset.connection === state) return;
    document.body.dataset.connection = state;
    render(byId("connection"), LABELS[state]);
    byId("unlock").hidden = state !== "locked";
    if (state === "live") byId("unlock").reset();
    if (state === "locked" && document.activeElement === document.body) byId("admin-key").focus();
  }
}

function showHint(element) {
  byId("admin-key").setAttribute("aria-invalid", element.matches(".bad"));
  render(byId("unlock-hint"), element);
}

function hint(code, flag) {
  if (code === "admin_key_required") {
    return notice("warning", "Not the admin key", "it opens the chat. The rest needs --admin-key.");
  }
  if (hasKey()) return notice("bad", "Wrong key", "the frontend refused that key.");
  return html("p.muted", `This frontend was started with ${flag}. The key stays in this tab.`);
}
