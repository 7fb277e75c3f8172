// The tree that rewinds have made. Each message in it is a place to go back to.

import { api } from "./api.js";
import { button, note } from "./controls.js";
import { h, redraw } from "./dom.js";
import { rewindDialog } from "./rewind.js";

export class Branches {
  element = h("section.rewinds");
  isStale = true;

  constructor(session) {
    this.session = session;
  }

  expire() {
    this.isStale = true;
  }

  async draw() {
    if (!(this.isStale && this.session.isDriver)) return;
    this.isStale = false;
    const tree = await api(`${this.session.path}/branches`);
    redraw(this.element, tree, () => [
      h("h2", null, tree.length > 1 ? "Branches" : "Messages"),
      this.branch(tree[0], tree),
    ]);
  }

  branch({ first, last, parent, current, prompts }, tree) {
    const go = (label, seq, title) =>
      button(label, () => rewindDialog(this.session, seq), { style: "quiet", title });
    const children = tree.filter((other) => other.parent >= first && other.parent <= last);
    const rows = [
      ...prompts.map(([seq, text]) => [seq, go(text, seq - 1, "Go back to before this message")]),
      ...children.map((other) => [other.parent + 0.5, this.branch(other, tree)]),
    ];
    const number = tree.findIndex((other) => other.first === first) + 1;
    return h(
      "div.branch",
      { "aria-current": current && "true" },
      tree.length > 1 &&
        note(
          `Branch ${number}${parent ? `, from event ${parent}` : ""}${current ? " · present" : ""}`,
        ),
      rows.sort((a, b) => a[0] - b[0]).map(([, row]) => row),
      !current &&
        prompts.length > 0 &&
        go(`↩ Return to branch ${number}`, last, "Go back to the end of this branch"),
    );
  }
}
