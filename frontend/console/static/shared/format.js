// Numbers as people read them. An unknown one is a dash.

export const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const time = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

const orUnknown = (format) => (value) => (value == null ? UNKNOWN : format(value));

export const count = orUnknown(whole.format);
export const compact = orUnknown((value) => short.format(Math.round(value * 10) / 10));
export const percent = orUnknown((share) => `${Math.round(share * 100)}%`);
export const clock = orUnknown((unixSeconds) => time.format(unixSeconds * 1000));

export const duration = orUnknown((ms) => {
  if (ms >= 999.5) return `${Number((ms / 1000).toFixed(ms < 10_000 ? 2 : 1))} s`;
  return `${Number(ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0))} ms`;
});

export const bytes = orUnknown((size) => {
  const units = ["B", "KiB", "MiB", "GiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  return `${Number((size / 1024 ** power).toFixed(1))} ${units[power]}`;
});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Those of the parts that are present, in a row. */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
