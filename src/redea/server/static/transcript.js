// The conversation: finished items, and beneath them whatever is being written right now.

import { api } from "./api.js";
import { Call, output } from "./calls.js";
import { button, note } from "./controls.js";
import { fill, folded, h } from "./dom.js";
import { fileName, linkTo } from "./format.js";
import { Live } from "./live.js";
import { markdown } from "./markdown.js";
import { picturesOf } from "./pictures.js";
import { rewindDialog, takeBack } from "./rewind.js";

const NEAR = 80; // pixels from the end, within which the view keeps following
const LONG = 600; // characters of a message that may need to scroll

const goBack = (label, title, work) => button(label, work, { style: "quiet.back.rewinds", title });

/** How each type of item is drawn. */
const ENTRIES = {
  user(item, session) {
    const { name, text = "", parent } = item;
    const back = goBack("Rewind", "Go back to before this message", () =>
      rewindDialog(session, parent, { message: text }),
    );
    const isLong = text.length > LONG || text.split("\n").length > 12;
    const body = h(isLong ? "p.long" : "p", { tabindex: isLong && 0 }, text);
    return h(
      "article.user",
      null,
      h("header", null, h("span", null, name), back),
      body,
      picturesOf(session.path, item),
    );
  },
  reply: ({ text, status }) => h("article.reply", null, markdown(text), status && note(status)),
  reasoning: ({ text }) => folded("thought", "Reasoning", () => markdown(text)),
  files({ text }, { id, isDriver }) {
    const names = text.split("\n").map(fileName).join(", ");
    const href = linkTo({ session: id, view: "changes" });
    return h("p.note.changed", null, "Changed ", isDriver ? h("a", { href }, names) : names);
  },
  port({ text: port, detail: address }, session) {
    if (!address) {
      const publish = button("Publish", () => session.publish(port), { style: "quiet.drives" });
      return h("p.note", { "data-offered": port }, `A command listens on port ${port}. `, publish);
    }
    session.element.querySelector(`[data-offered="${Number(port)}"]`)?.remove();
    return note([
      `Port ${port} is open at `,
      h("a", { href: address, target: "_blank", rel: "noopener noreferrer" }, address),
    ]);
  },
  end({ seq, status, text }, session) {
    const back = goBack("Rewind", "Go back to this point", () => rewindDialog(session, seq));
    return h(
      "div.end",
      { "data-status": status },
      h("p", null, h("b", null, status), text && ` ${text}`),
      back,
    );
  },
  rewound({ text, status, parent, only }, session) {
    const undo = () =>
      only
        ? takeBack(session, only, parent)
        : rewindDialog(session, parent, { title: "Undo the rewind", way: status });
    return h("div.end", null, h("p", null, text), goBack("Undo", "Go back to before this", undo));
  },
  forked({ text, name }, { me }) {
    return note(
      [text, !me.token.session && [" ", h("a", { href: linkTo({ session: name }) }, "Open it")]],
      "warning",
    );
  },
  note: (item, session) =>
    item.more
      ? folded("thought", item.text, () => output(session, item, ""))
      : note(item.text, item.status),
};

export class Transcript {
  items = [];
  calls = new Map();
  following = true;
  top = h("div.earlier");
  list = h("div.items", { role: "log", "aria-label": "Transcript" });

  constructor(session) {
    this.session = session;
    this.live = new Live(session, (call) => this.calls.get(call)?.tail);
    const content = h("div.column", null, this.top, this.list, this.live.draft, this.live.activity);
    this.element = h(
      "div.transcript",
      { tabindex: 0, role: "group", "aria-label": "Conversation" },
      content,
    );
    this.followEnd(this.element, content);
  }

  followEnd(box, content) {
    let before = 0;
    box.addEventListener("scroll", () => {
      const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR;
      this.following = isAtEnd || (this.following && box.scrollTop >= before);
      before = box.scrollTop;
    });
    const observer = new ResizeObserver(() => this.following && box.scrollTo(0, box.scrollHeight));
    observer.observe(content);
    observer.observe(box);
  }

  toEnd() {
    this.following = true;
    this.element.scrollTo(0, this.element.scrollHeight);
  }

  show({ items, earlier }) {
    this.items = [];
    this.calls.clear();
    fill(this.list);
    fill(this.top, earlier && button("Show earlier", () => this.showEarlier(earlier)));
    this.add(items);
  }

  async showEarlier(until) {
    const page = await api(`${this.session.path}/transcript?until=${until}`);
    const fromEnd = this.element.scrollHeight - this.element.scrollTop;
    this.following = false;
    this.show({ ...page, items: [...page.items, ...this.items] });
    this.element.scrollTop = this.element.scrollHeight - fromEnd;
  }

  add(items) {
    for (const item of items) {
      this.items.push(item);
      if (item.call) this.addToCall(item);
      else this.list.append(ENTRIES[item.type](item, this.session));
      if (item.type === "end") this.endCalls();
    }
  }

  addToCall(item) {
    if (item.type === "call" || !this.calls.has(item.call)) {
      this.calls.set(item.call, new Call(this.session, item));
      this.list.append(this.calls.get(item.call).element);
    }
    this.calls.get(item.call).take(item);
    if (item.type === "result") this.live.drop(item.call);
  }

  endCalls() {
    for (const box of this.list.querySelectorAll(".working")) box.classList.remove("working");
    for (const call of [...this.live.texts.keys()]) this.live.drop(call);
  }
}
