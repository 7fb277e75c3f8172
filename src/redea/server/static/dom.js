// Everything on the page is built here, from text nodes. No string is ever parsed as markup.

// Controls, and the marks that reorder or hide text, which could disguise a command.
const UNSAFE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

export const safe = (text) => text.replace(UNSAFE, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : safe(String(child))));

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value || value === 0) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of nodes(children)) element.append(child);
  return element;
}

/** `h("p.note", {title: "…"}, "text", child)`. Children that are false or empty are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = build(document.createElement(tag), attributes, children);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const fill = (element, ...children) => element.replaceChildren(...nodes(children));

const drawnFrom = new WeakMap();

/** Draws only when the data has changed, so that focus and typed text survive. */
export function redraw(element, data, draw) {
  const key = JSON.stringify(data);
  if (drawnFrom.get(element) === key) return;
  drawnFrom.set(element, key);
  const focused = element.contains(document.activeElement) && document.activeElement.getAttribute("href");
  fill(element, draw(data));
  if (focused) [...element.querySelectorAll("a")].find((a) => a.getAttribute("href") === focused)?.focus();
}

let toastTimer;

export function toast(text) {
  const box = document.getElementById("toast");
  fill(box, text);
  // Only a popover can lie above an open dialog.
  box.hidden = false;
  box.popover = "manual";
  box.togglePopover?.(false);
  box.togglePopover?.(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (box.hidden = true), 7000);
}

/** A button that cannot be pressed again while it works, and that reports a failure. */
export function button(label, work, { style = "", ...attributes } = {}) {
  let working = false;
  async function press() {
    if (working) return;
    working = true;
    element.setAttribute("aria-busy", "true");
    try {
      await work();
    } catch (error) {
      toast(error.message);
    }
    working = false;
    element.removeAttribute("aria-busy");
  }
  const element = h(`button.${style}`, { type: "button", onclick: press, ...attributes }, label);
  return element;
}

export function dialog(title, ...children) {
  const close = button("Close", () => box.close(), { style: "quiet" });
  const box = h(
    "dialog",
    { "aria-label": title, onclose: () => box.remove() },
    h("header", null, h("h2", null, title), close),
    children,
  );
  document.body.append(box);
  box.showModal();
  return box;
}

const TONES = [
  [/^(diff --git|--- |\+\+\+ |@@|new file|deleted file)/, "meta"],
  [/^\+/, "added"],
  [/^-/, "removed"],
];
const DIFF_LINES = 5000;

export function diff(text) {
  const lines = text.replace(/\n$/, "").split("\n").filter((line) => !line.startsWith("index "));
  if (lines.length > DIFF_LINES) lines.splice(DIFF_LINES, Infinity, `… ${lines.length - DIFF_LINES} more lines`);
  const tone = (line) => TONES.find(([pattern]) => pattern.test(line))?.[1] ?? "";
  return h("pre.diff", null, lines.map((line) => h(`span.${tone(line)}`, null, line || " ")));
}

export const badge = (status) => h("span.badge", { "data-status": status }, status);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
export const tokens = (number) => compact.format(number);
export const dollars = (cost) => `$${cost.toFixed(cost >= 0.1 || !cost ? 2 : 4)}`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
