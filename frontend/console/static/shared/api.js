// Calls to the frontend. URLs are relative, so the console works under a proxy's prefix.

const TIMEOUT_MS = 4000; // A frozen frontend accepts connections but never answers.
const KEY = "baton.key"; // The admin key opens everything, and an API key at least the chat.

/** The frontend did not answer. */
export class Lost extends Error {}

/** The frontend answered with an error. */
export class Refused extends Error {
  constructor(message, status, code, key) {
    super(message);
    this.status = status;
    this.code = code;
    this.key = key; // The key that was sent. The user may have entered another since.
  }
}

let key = null;
try {
  key = sessionStorage.getItem(KEY);
} catch {
  // Storage is blocked, so a key lasts as long as the page.
}

export const hasKey = () => key !== null;

export const isCurrentKey = (sent) => sent === key;

export function setKey(entered) {
  key = entered;
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // Storage is blocked.
  }
}

/** The JSON at `path`. Throws `Lost` or `Refused`. */
export async function get(path) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await send(path, { signal, cache: "no-store" });
  return response.json().catch(lose);
}

export const getRequest = (id) => get(`admin/requests/${encodeURIComponent(id)}`);

/** Start a chat completion. Gives its request's id, and its chunks' choices as they come. */
export async function startChat(body, signal) {
  const response = await send("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  return { id: response.headers.get("x-request-id"), choices: readChoices(response) };
}

async function* readChoices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(lose);
    if (done) throw new Lost("the reply broke off");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Refused(error.message, response.status);
      yield* choices;
    }
  }
}

async function send(path, options) {
  const headers = { ...options.headers };
  const sentKey = key;
  if (hasKey()) {
    // A header holds bytes, and the frontend compares them with the key's UTF-8.
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  }
  const response = await fetch(path, { ...options, headers }).catch(lose);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) throw new Refused(error.message, response.status, error.code, sentKey);
  throw new Lost(`something else answered in its place, with status ${response.status}`);
}

function lose(cause) {
  const isSilent = cause.name === "TimeoutError";
  const reason = isSilent ? `no answer in ${TIMEOUT_MS / 1000} s` : "the connection failed";
  throw new Lost(reason, { cause });
}
