// The conversation: finished items, and beneath them whatever is being written right now.

import { api } from "./api.js";
import { button, count, diff, fill, h } from "./dom.js";
import { markdown } from "./markdown.js";

const NEAR = 80; // pixels from the end, within which the view keeps following
const LIVE_EVERY = 60; // milliseconds

/** Its content is built when it is first opened. */
function folded(selector, summary, content) {
  const body = h("div.body");
  const refresh = () => box.open && fill(body, content());
  const box = h(`details.${selector}`, { ontoggle: refresh }, h("summary", null, summary), body);
  return Object.assign(box, { refresh });
}

export class Transcript {
  constructor(path, onRewind, onPublish) {
    Object.assign(this, { path, onRewind, onPublish, items: [], calls: new Map(), draft: {}, following: true });
    this.top = h("div.earlier");
    this.list = h("div.items", { role: "log", "aria-label": "Transcript" });
    this.live = h("div.live");
    const content = h("div.column", null, this.top, this.list, this.live);
    const box = (this.element = h("div.transcript", { tabindex: 0 }, content));
    let before = 0;
    box.addEventListener("scroll", () => {
      const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR;
      this.following = atEnd || (this.following && box.scrollTop >= before);
      before = box.scrollTop;
    });
    const observer = new ResizeObserver(() => this.following && (box.scrollTop = box.scrollHeight));
    observer.observe(content);
    observer.observe(box);
  }

  show({ items, earlier }) {
    this.items = [];
    this.calls.clear();
    fill(this.list);
    fill(this.top, earlier && button("Show earlier", () => this.showEarlier(earlier)));
    this.add(items);
  }

  async showEarlier(until) {
    const page = await api(`${this.path}/transcript?until=${until}`);
    const fromEnd = this.element.scrollHeight - this.element.scrollTop;
    this.following = false;
    this.show({ ...page, items: [...page.items, ...this.items] });
    this.element.scrollTop = this.element.scrollHeight - fromEnd;
  }

  add(items) {
    for (const item of items) {
      this.items.push(item);
      const element = item.call ? this.call(item) : this.entry(item);
      if (element) this.list.append(element);
    }
  }

  entry(item) {
    const back = (label, seq) => button("Rewind", () => this.onRewind(seq), { style: "quiet.back.drives", title: label });
    switch (item.type) {
      case "user":
        return h(
          "article.user",
          null,
          h("header", null, h("span", null, item.name), back("Go back to before this message", item.parent)),
          h("p", null, item.text),
        );
      case "reply":
        return h("article.reply", null, markdown(item.text), item.status && h("p.note", null, item.status));
      case "reasoning":
        return folded("thought", "Reasoning", () => markdown(item.text));
      case "files":
        return h("p.note.files", null, "Changed ", item.text.split("\n").join(", "));
      case "port":
        if (item.detail) document.querySelector(`[data-offered="${Number(item.text)}"]`)?.remove();
        return h(
          "p.note",
          { "data-offered": item.detail ? null : item.text },
          item.detail
            ? [`Port ${item.text} is open at `, h("a", { href: item.detail, target: "_blank", rel: "noopener noreferrer" }, item.detail)]
            : [`A command listens on port ${item.text}. `, button("Publish", () => this.onPublish(item.text), { style: "quiet.drives" })],
        );
      case "end":
        for (const call of this.calls.values()) call.box.classList.remove("working");
        return h(
          "div.end",
          { "data-status": item.status },
          h("p", null, h("b", null, item.status), item.text && ` ${item.text}`),
          back("Go back to this point", item.seq),
        );
      default:
        if (item.more) return folded("thought", item.text, () => this.output(item, ""));
        return h("p.note", { "data-status": item.status }, item.text);
    }
  }

  /** All items of a call share one card. Returns the card if it is new. */
  call(item) {
    const known = item.type !== "call" && this.calls.get(item.call);
    const call = known || this.card(item);
    if (item.type === "started") call.box.classList.add("working");
    if (item.type === "result") {
      call.result = item;
      call.box.classList.remove("working");
      call.box.dataset.status = item.status;
      const lines = item.text ? item.text.trimEnd().split("\n").length : 0;
      fill(call.state, item.status === "ok" ? lines > 1 && count(lines, "line") : item.status);
      fill(call.tail);
      call.box.refresh();
    }
    return known ? null : h("div.step", null, call.box, call.tail);
  }

  card(item) {
    const call = { state: h("span.state"), tail: h("pre.tail") };
    const what = item.type === "result" ? "" : item.text;
    const summary = [h("b", null, item.name), h("span.what", null, what), call.state];
    call.box = folded("call", summary, () => [
      item.detail && (item.diff ? diff(item.detail) : h("pre.input", null, item.detail)),
      call.result && this.output(call.result, call.result.text || "(no output)"),
      call.result && button("Rewind to here", () => this.onRewind(call.result.seq), { style: "quiet.drives" }),
    ]);
    call.box.open = Boolean(item.diff && item.detail?.split("\n").length <= 16);
    this.calls.set(item.call, call);
    return call;
  }

  output(item, text) {
    const shown = h("pre.output", { tabindex: 0 }, text);
    const all = button("Show all output", async () => {
      fill(shown, await api(`${this.path}/output/${item.seq}`));
      all.remove();
    }, { style: "quiet" });
    return [shown, item.more && all];
  }

  delta({ kind, text, call }) {
    if (call) {
      const tail = this.calls.get(call)?.tail;
      if (tail) fill(tail, text.trimEnd().split("\n").slice(-6).join("\n"));
      return;
    }
    this.draft[kind] = kind === "status" ? text : (this.draft[kind] ?? "") + text;
    if (kind !== "status") this.draft.status = "";
    this.timer ??= setTimeout(() => this.drawDraft(), LIVE_EVERY);
  }

  clearDraft() {
    this.draft = {};
    this.drawDraft();
  }

  drawDraft() {
    clearTimeout(this.timer);
    this.timer = null;
    const { text, reasoning, status, failure } = this.draft;
    fill(
      this.live,
      reasoning && !text && h("p.note", null, `…${reasoning.slice(-300)}`),
      text && h("article.reply", null, markdown(text)),
      status && h("p.note", null, status),
      failure && h("p.note", { "data-status": "bad" }, failure),
    );
  }
}
