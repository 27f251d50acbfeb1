// Axes that end on round numbers.

/** The least of 1, 2 or 5 times a power of ten that is not below `value`. */
export function roundUp(value) {
  if (!(value > 0)) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

/** Round values from zero to at most `end`, in no more than `steps` steps. */
export function ticks(end, steps) {
  const step = roundUp(end / steps);
  return Array.from({ length: Math.floor(end / step) + 1 }, (_, index) => index * step);
}
