// A reviewer's comments on lines. Like a message, they are a draft in this tab until they are sent.

import { newId } from "./api.js";
import { button } from "./controls.js";
import { diffLine } from "./diff.js";
import { h } from "./dom.js";

const textOf = (line) => line.spans.map(([, text]) => text).join("");
const placeOf = (path, line) =>
  line.new ? `${path}, line ${line.new}` : `${path}, removed line ${line.old}`;

export class Comments {
  constructor(session, onChange) {
    Object.assign(this, { slot: `redea-comments-${session}`, onChange });
    // The message's id is kept, so that sending again, even after a reload, cannot double it.
    this.id = sessionStorage.getItem(`id-of-${this.slot}`) ?? newId();
    // By the place and the text of their line, which is also how the message introduces them.
    this.texts = new Map(JSON.parse(sessionStorage.getItem(this.slot) ?? "[]"));
  }

  get message() {
    const parts = [...this.texts].map(([about, text]) => `${about}\n${text.trim()}`);
    return ["Comments on your changes:", ...parts].join("\n\n");
  }

  set(about, text) {
    if (text.trim()) this.texts.set(about, text);
    else this.texts.delete(about);
    this.id = newId();
    sessionStorage.setItem(`id-of-${this.slot}`, this.id);
    sessionStorage.setItem(this.slot, JSON.stringify([...this.texts]));
    this.onChange();
  }

  clear() {
    for (const about of [...this.texts.keys()]) this.set(about, "");
    for (const box of document.querySelectorAll(".remark")) box.remove();
  }

  /** A diff whose line numbers open a comment. It is one stop for Tab, and arrows move within it. */
  diff(path, lines) {
    const rows = lines.map((line) => this.line(path, line));
    const element = h("div.diff", { onkeydown: moveFocus }, rows);
    element.querySelector(":is(.added, .removed) .gutter")?.setAttribute("tabindex", 0);
    return element;
  }

  line(path, line) {
    if (line.kind === "meta") return diffLine(line, h("span.gutter"));
    const place = placeOf(path, line);
    const about = `${place}:\n> ${textOf(line).trim().slice(0, 200)}`;
    const onclick = () => {
      if (!row.nextElementSibling?.matches(".remark")) row.after(this.editor(about, place, gutter));
      row.nextElementSibling.querySelector("textarea").focus();
    };
    const attributes = {
      type: "button",
      tabindex: -1,
      "aria-label": `Comment on ${place}`,
      onclick,
    };
    const gutter = h("button.gutter", attributes, line.new ?? line.old);
    const row = diffLine(line, gutter);
    return [row, this.texts.has(about) && this.editor(about, place, gutter)];
  }

  editor(about, place, gutter) {
    const remove = () => {
      this.set(about, "");
      box.remove();
      gutter.focus();
    };
    const input = h("textarea", {
      rows: 2,
      "aria-label": `Your comment on ${place}`,
      placeholder: "What should change here?",
      oninput: () => this.set(about, input.value),
      onkeydown: ({ key }) => key === "Escape" && (input.value.trim() ? gutter.focus() : remove()),
    });
    input.value = this.texts.get(about) ?? "";
    const box = h("div.remark", null, input, button("Remove", remove, { style: "quiet" }));
    return box;
  }
}

function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!(step && event.target.matches(".gutter"))) return;
  event.preventDefault();
  const all = [...event.currentTarget.querySelectorAll("button.gutter")];
  const next = all[all.indexOf(event.target) + step] ?? event.target;
  for (const gutter of all) gutter.tabIndex = gutter === next ? 0 : -1;
  next.focus();
}
