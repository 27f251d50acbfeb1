// Workers that vanished without draining. The frontend forgets them in seconds, so the page keeps
// showing them for a minute.

const SHOWN_S = 60;

const TROUBLED = new Set(["unreachable", "stuck"]);

export class LostWorkers {
  #troubled = new Map(); // By id, each as it was last seen.

  /** Take the workers that are listed now. Gives those that went lately, in the state `gone`. */
  note(workers) {
    const now = Date.now() / 1000;
    const listed = new Set(workers.map((worker) => worker.id));
    for (const worker of workers) {
      if (TROUBLED.has(worker.state)) this.#troubled.set(worker.id, { ...worker, seenAt: now });
      else this.#troubled.delete(worker.id);
    }
    for (const [id, { seenAt }] of this.#troubled) {
      if (now - seenAt > SHOWN_S) this.#troubled.delete(id);
    }
    return [...this.#troubled.values()]
      .filter((worker) => !listed.has(worker.id))
      .map((worker) => ({ ...worker, state: "gone", lastState: worker.state }));
  }
}
