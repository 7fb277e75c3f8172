// The small parts that every view uses.

import { fill, h } from "./dom.js";

const TOAST_TIME = 8000;
const LISTED = 200;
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
  toastTimer = setTimeout(() => {
    box.hidden = true;
  }, TOAST_TIME);
}

/** Runs `work`, and tells the user if it fails. */
export async function reporting(work) {
  try {
    await work();
  } catch (error) {
    toast(error.message);
  }
}

/** A button that cannot be pressed again while it works, and that reports a failure. */
export function button(label, work, { style = "", ...attributes } = {}) {
  async function press() {
    if (element.hasAttribute("aria-busy")) return;
    element.setAttribute("aria-busy", "true");
    await reporting(work);
    element.removeAttribute("aria-busy");
  }
  const element = h(`button.${style}`, { type: "button", onclick: press, ...attributes }, label);
  return element;
}

/** A button without a border. `style` adds classes, such as `drives`, which hides it from spectators. */
export const quiet = (label, work, style = "") => button(label, work, { style: `quiet.${style}` });

/** A one-line input, in which Enter calls `onEnter`. */
export function field(label, onEnter, attributes) {
  function onkeydown(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    onEnter();
  }
  return h("input", { "aria-label": label, placeholder: label, onkeydown, ...attributes });
}

export function dialog(title, ...children) {
  const close = button("Close", () => box.close(), { style: "quiet" });
  const header = h("div.dialog-title", null, h("h2", null, title), close);
  const box = h("dialog", { "aria-label": title, onclose: () => box.remove() }, header, children);
  document.body.append(box);
  box.showModal();
  return box;
}

export function wideDialog(title, ...children) {
  const box = dialog(title, ...children);
  box.classList.add("wide");
  return box;
}

/** A heading with a list, or nothing if the list is empty. */
export function listing(title, lines) {
  const rest = lines.length - LISTED;
  const shown = rest > 0 ? [...lines.slice(0, LISTED), `and ${rest} more`] : lines;
  const rows = shown.map((line) => h("li", null, line));
  return lines.length > 0 && [h("h3", null, title), h("ul", null, rows)];
}

export const note = (text, status) => h("p.note", { "data-status": status }, text);
export const badge = (status) => h("span.badge", { "data-status": status }, status);
export const actions = (...children) => h("div.actions", null, children);

/** Text that may scroll, and so must be able to take the keyboard's focus. */
export const preformatted = (text, style = "") => h(`pre.${style}`, { tabindex: 0 }, text);

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
