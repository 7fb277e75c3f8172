// The card of one tool call, which gathers all of that call's items.

import { api } from "./api.js";
import { button, preformatted } from "./controls.js";
import { diffOfCall } from "./diff.js";
import { fill, folded, h } from "./dom.js";
import { count } from "./format.js";
import { picturesOf } from "./pictures.js";
import { rewindDialog } from "./rewind.js";
import { todoList } from "./work.js";

const OPEN_LINES = 16; // a diff up to this long is shown unasked

/** An item's text, with a button for the rest if that was cut. */
export function output(session, { seq, more }, text) {
  const shown = preformatted(text, "output");
  async function showAll() {
    fill(shown, await api(`${session.path}/output/${seq}`));
    shown.focus();
    all.remove();
  }
  const all = button("Show all output", showAll, { style: "quiet" });
  return [shown, more && all];
}

export class Call {
  state = h("span.state");
  tail = h("pre.tail");

  constructor(session, first) {
    Object.assign(this, { session, first });
    const title = h("span.what", null, first.type === "result" ? "" : first.text);
    this.box = folded("call", [h("b", null, first.name), title, this.state], () => this.content());
    this.box.open = Boolean(first.diff && first.detail?.split("\n").length <= OPEN_LINES);
    this.element = h("div.step", null, this.box, this.tail);
  }

  take(item) {
    this.box.classList.toggle("working", item.type === "started");
    if (item.type !== "result") return;
    this.result = item;
    this.box.dataset.status = item.status;
    const lines = item.text ? item.text.trimEnd().split("\n").length : 0;
    fill(this.state, item.status === "ok" ? lines > 1 && count(lines, "line") : item.status);
    this.box.refresh();
  }

  content() {
    const { session, first, result } = this;
    const change = first.diff && h("div.change", { tabindex: 0 }, diffOfCall(first.detail ?? ""));
    const input = first.detail && (change || preformatted(first.detail, "input"));
    if (!result) return input;
    return [
      input,
      result.todos ? todoList(result.todos) : output(session, result, result.text || "(no output)"),
      picturesOf(session.path, result),
      button("Rewind to here", () => rewindDialog(session, result.seq), { style: "quiet.rewinds" }),
    ];
  }
}
