// Which request is shown in detail. One that was picked is in the address, so it can be shared.

/** Any link to this address picks the request. */
export const addressOf = (id) => `#request=${id}`;

/** Whatever the address gives as an id, however damaged, or null if it names no request. */
function idIn(hash) {
  let text = hash;
  try {
    text = decodeURIComponent(hash);
  } catch {
    // A broken escape stays as it is, and the id is reported as damaged.
  }
  return /^#request=(.*)$/s.exec(text)?.[1].trim() ?? null;
}

export class Selection {
  id = null;
  #wasCleared = false;
  #onChange;

  /** `onChange` takes the id or null, and whether to `reveal` the request and `focus` it. */
  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("click", (event) => this.#follow(event));
    addEventListener("hashchange", () => this.#readAddress());
    if (this.picked !== null) this.#readAddress();
  }

  get picked() {
    return idIn(location.hash);
  }

  /** Whether nothing is shown, and the user has not asked for that. */
  get isVacant() {
    return this.id === null && !this.#wasCleared;
  }

  /** Show this request, unless the user has picked one. */
  suggest(id) {
    if (this.picked === null) this.#select(id);
  }

  pick(id, how) {
    history.replaceState(null, "", addressOf(id)); // Browsing the list should not fill the history.
    this.#select(id, how);
  }

  clear() {
    history.replaceState(null, "", location.pathname + location.search);
    this.#select(null);
  }

  #readAddress() {
    this.#select(this.picked, { reveal: this.picked !== null });
  }

  #follow(event) {
    const link = event.target.closest("a[href^='#request=']");
    if (!link || event.defaultPrevented || opensElsewhere(event)) return;
    event.preventDefault();
    this.pick(idIn(link.hash), { reveal: true, focus: true });
  }

  #select(id, how = {}) {
    this.id = id;
    this.#wasCleared = id === null;
    this.#onChange(id, how);
  }
}

export const opensElsewhere = (click) => click.ctrlKey || click.metaKey || click.shiftKey;
