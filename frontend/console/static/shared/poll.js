// Repeating a task while somebody can see the result.

/**
 * Run `task` now, and again `intervalMs` after each run ends, so that a slow frontend is never
 * asked twice at once. A hidden tab rests. Returns a function that brings the next run forward.
 */
export function poll(intervalMs, task) {
  let timer = null;
  let isRunning = false;
  let isDue = false;

  async function run() {
    clearTimeout(timer);
    isDue = isRunning;
    if (isRunning || document.hidden) return;
    isRunning = true;
    try {
      await task();
    } finally {
      isRunning = false;
      timer = setTimeout(run, isDue ? 0 : intervalMs);
    }
  }

  document.addEventListener("visibilitychange", run);
  run();
  return run;
}
