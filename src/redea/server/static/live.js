// The live text of the reply and of running commands, and the line that says what the run waits for.
// The server sends the live text so far again on each new connection.

import { button, note } from "./controls.js";
import { fill, h, redraw } from "./dom.js";
import { duration } from "./format.js";
import { markdown } from "./markdown.js";
import { runningOutput } from "./work.js";

const EVERY = 60; // milliseconds
const TAIL_LINES = 8;
const TAIL_LENGTH = 4000;

const lastLines = (text = "") =>
  text
    .trimEnd()
    .split(/\r*\n|\r/)
    .slice(-TAIL_LINES)
    .join("\n");

export class Live {
  texts = new Map(); // by the id of a call, or "" for the reply; each has its text by kind
  draft = h("div.live");
  label = h("span.what");
  clock = h("span.clock");
  controls = h("span.extra");
  activity = h("div.activity", { hidden: true }, this.label, this.clock, this.controls);

  /** `tailOf` returns the element for a call's output. */
  constructor(session, tailOf) {
    Object.assign(this, { session, tailOf });
    this.ticker = setInterval(() => this.drawActivity(), 1000);
  }

  close() {
    clearInterval(this.ticker);
  }

  /** Forgets all text. What the new connection repeats is drawn in the same frame. */
  restart() {
    for (const call of this.texts.keys()) this.texts.set(call, {});
    this.drawSoon();
  }

  add({ kind, text, call }) {
    const known = this.texts.get(call) ?? {};
    const whole = kind === "status" ? text : (known[kind] ?? "") + text;
    this.texts.set(call, {
      ...known,
      status: "",
      [kind]: kind === "output" ? whole.slice(-TAIL_LENGTH) : whole,
    });
    this.drawSoon();
  }

  drop(call) {
    if (!this.texts.has(call)) return;
    this.texts.set(call, {});
    this.draw();
    this.texts.delete(call);
  }

  drawSoon() {
    this.timer ??= setTimeout(() => this.draw(), EVERY);
  }

  draw() {
    clearTimeout(this.timer);
    this.timer = null;
    for (const [call, { output, status }] of this.texts) {
      const tail = this.tailOf(call);
      if (tail) redraw(tail, status || lastLines(output), (text) => text);
    }
    redraw(this.draft, this.texts.get("") ?? {}, ({ text, reasoning, output, failure }) => [
      reasoning && !text && note(`…${reasoning.slice(-300)}`),
      text && h("article.reply", null, markdown(text)),
      output && h("pre.tail", null, lastLines(output)),
      failure && note(failure, "bad"),
    ]);
    this.drawActivity();
  }

  showActivity({ standing, now }) {
    const { session } = this;
    const { activity, busy, can_background } = standing;
    // The two clocks may differ, so only the server's count of seconds is used.
    this.waiting = activity && {
      text: activity.text,
      since: Date.now() / 1000 - (now - activity.since),
    };
    this.isBusy = busy;
    redraw(
      this.controls,
      can_background && session.isDriver,
      (isOffered) =>
        isOffered && [
          button("All output", () => runningOutput(session), { style: "quiet" }),
          button("To background", () => session.send({ kind: "background" }), {
            style: "quiet.drives",
          }),
        ],
    );
    this.drawActivity();
  }

  drawActivity() {
    const { status, text, reasoning } = this.texts.get("") ?? {};
    const label =
      (this.isBusy && status) ||
      (this.waiting && (text || reasoning ? "Writing" : this.waiting.text));
    this.activity.hidden = !label;
    fill(this.label, label);
    fill(this.clock, this.waiting && duration(Date.now() / 1000 - this.waiting.since));
  }
}
