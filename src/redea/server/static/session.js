// One session. It shows the server's overview of it, and sends commands.

import { api, newId, pause, sessionPath } from "./api.js";
import { reporting, toast } from "./controls.js";
import { Details } from "./details.js";
import { Dock } from "./dock.js";
import { fill, h } from "./dom.js";
import { Header } from "./header.js";
import { Review } from "./review.js";
import { modeOf, settingsDialog } from "./settings.js";
import { follow } from "./stream.js";
import { Transcript } from "./transcript.js";

const MOST_ITEMS = 3000; // beyond these, a tab that is left open starts again from the latest
const EVERY = 2000;
const COMMAND_PATIENCE = 10_000;

export class Session {
  view = "conversation";
  offline = h("p.offline", { role: "status", hidden: true }, "Reconnecting…");

  constructor(id, me, onChange) {
    Object.assign(this, {
      id,
      me,
      onChange,
      path: sessionPath(id),
      isDriver: me.token.role === "driver",
    });
    this.header = new Header(this);
    this.transcript = new Transcript(this);
    this.dock = new Dock(this);
    this.details = new Details(this);
    this.review = new Review(this);
    const conversation = h("div.conversation", null, this.transcript.element, this.dock.element);
    const panes = h(
      "div.panes",
      null,
      this.offline,
      conversation,
      this.review.element,
      this.details.element,
    );
    this.element = h("main.session", null, this.header.element, panes);
    // No event tells of a crash elsewhere, or of a message that another client has left waiting.
    this.timer = setInterval(() => document.hidden || this.refresh(), EVERY);
    this.connect();
  }

  get standing() {
    return this.overview.standing;
  }

  /** The model's open question, if that is what waits first. */
  get question() {
    const request = this.overview?.request?.request;
    return request?.name === "ask" && request;
  }

  showView(view) {
    this.view = view === "details" || (view === "changes" && this.isDriver) ? view : "conversation";
    this.element.dataset.view = this.view;
    this.review.expire();
    if (this.overview) this.header.draw(this.overview);
    this.refresh();
  }

  connect() {
    this.stream?.abort();
    this.stream = new AbortController();
    const back = h("a", { href: "#" }, "Back");
    follow(`${this.path}/view`, this.stream.signal, {
      opened: () => {
        this.offline.hidden = true;
        this.transcript.live.restart();
      },
      broken: () => {
        this.offline.hidden = false;
      },
      refused: (text) => {
        this.close();
        fill(this.element, h("div.welcome", null, h("h1", null, text), back));
      },
      snapshot: (page) => this.transcript.show(page),
      items: (event) => this.take(event),
      delta: (delta) => this.transcript.live.add(delta),
    });
  }

  close() {
    this.stream.abort();
    clearInterval(this.timer);
    this.transcript.live.close();
  }

  take({ kind, items, ends_live_text }) {
    if (ends_live_text) this.transcript.live.drop("");
    if (kind === "user_message" || kind === "rewound") this.details.branches.expire();
    if (kind === "merged" || kind === "git_changed") this.review.expire();
    this.transcript.add(items);
    const isCrowded = this.transcript.following && this.transcript.items.length > MOST_ITEMS;
    if (kind === "rewound" || kind === "erased" || isCrowded) this.connect();
    this.refresh();
  }

  /** Fetches the overview and draws it. Calls in quick succession share a request. */
  async refresh() {
    this.isStale = true;
    if (this.isRefreshing) return;
    this.isRefreshing = true;
    while (this.isStale && !this.stream.signal.aborted) {
      this.isStale = false;
      try {
        const overview = await api(this.path, undefined, { patience: COMMAND_PATIENCE });
        if (!this.stream.signal.aborted) await this.draw(overview);
      } catch (error) {
        if (error.transient === undefined) reportError(error);
        else if (!(error.transient || this.stream.signal.aborted)) toast(error.message);
      }
      await pause(200);
    }
    this.isRefreshing = false;
  }

  draw(overview) {
    const { status, standing, restriction, owner } = overview;
    if (status !== this.overview?.status) this.onChange();
    this.overview = overview;
    // Without each class, the style sheet hides the controls that have `drives`, `stops` or `rewinds`.
    this.element.classList.toggle("may-drive", !restriction);
    this.element.classList.toggle("may-stop", !restriction || restriction.may_stop);
    this.element.classList.toggle("may-rewind", !(restriction || owner));
    if (this.wasInterrupted && !standing.busy) {
      // The interrupt has made way for a message that was to enter at the next step.
      this.wasInterrupted = false;
      if (standing.messages.some(({ queue }) => !queue))
        reporting(() => this.send({ kind: "resume" }));
    }
    this.header.draw(overview);
    this.dock.draw(overview);
    this.transcript.live.showActivity(overview);
    if (this.view === "changes") this.review.draw(overview);
    return this.details.draw(overview);
  }

  async send({ id = newId(), ...command }) {
    this.transcript.toEnd(); // where the outcome will show
    const patience = COMMAND_PATIENCE * (command.images?.length ? 12 : 1);
    await api(`${this.path}/commands`, { id, ...command }, { patience });
    this.refresh();
  }

  say(message) {
    return this.send({ kind: "prompt", ...message });
  }

  async interrupt() {
    await this.send({ kind: "interrupt" });
    this.wasInterrupted = !this.overview.restriction;
  }

  publish(port) {
    return this.send({ kind: "slash", name: "publish", argument: port });
  }

  /** Sends changes of settings, in order. */
  async change(changes) {
    for (const values of changes) await this.send({ kind: "set", values });
  }

  chooseSettings() {
    const now = { model: this.standing.model, mode: modeOf(this.standing) };
    const offered = { modes: this.me.modes, models: `${this.path}/names/models` };
    return settingsDialog({ ...now, ...offered }, (changes) => this.change(changes));
  }

  async rename(name) {
    await api(`${this.path}/name`, { name });
    this.onChange();
    this.refresh();
  }
}
