// Everything on the page is built here, from text nodes. No string is ever parsed as markup.

// Controls, and the marks that reorder or hide text, which could disguise a command.
const UNSAFE = /[^\P{Cc}\t\n\r]|[\u200b\u2028-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

export const safe = (text) =>
  text.replace(UNSAFE, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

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
const identity = (control) =>
  control.getAttribute("href") ?? control.ariaLabel ?? control.textContent;

/** Draws only when the data has changed, so that typed text survives. The focus is kept. */
export function redraw(element, data, draw) {
  const key = JSON.stringify(data);
  if (drawnFrom.get(element) === key) return;
  drawnFrom.set(element, key);
  const focused = element.contains(document.activeElement) && identity(document.activeElement);
  fill(element, draw(data));
  if (!focused) return;
  [...element.querySelectorAll("a, button")]
    .find((control) => identity(control) === focused)
    ?.focus();
}

/** A `details` element whose content is built when it is opened, and again on `refresh()`. */
export function folded(selector, summary, content) {
  const body = h("div.body");
  const refresh = () => box.open && fill(body, content());
  const box = h(`details.${selector}`, { ontoggle: refresh }, h("summary", null, summary), body);
  return Object.assign(box, { refresh });
}
