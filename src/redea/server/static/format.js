// Numbers, times and links as the page writes them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const tokens = (number) => compact.format(number);
export const dollars = (cost) => `$${cost.toFixed(cost >= 0.1 || !cost ? 2 : 4)}`;
export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const bytes = (size) =>
  size < 1000 ? count(size, "byte") : `${Math.round(size / 1000).toLocaleString("en")} kB`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const withReasons = (reasons) =>
  Object.entries(reasons).map(([path, why]) => `${path}: ${why}`);

/** A path on one line. The server writes a byte that is not UTF-8 as NUL and two digits. */
export const fileName = (path) =>
  path.replaceAll("\0", "\\x").replace(/[\t\n\r]/g, (mark) => JSON.stringify(mark).slice(1, -1));

export function duration(seconds) {
  const whole = Math.max(Math.floor(seconds), 0);
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function ago(time) {
  const minutes = (Date.now() / 1000 - time) / 60;
  if (minutes < 1) return "now";
  if (minutes < 60) return `${Math.floor(minutes)} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

/** The address of a place in the page, such as `{session, view}`. */
export const linkTo = (place) => `#${new URLSearchParams(place)}`;
