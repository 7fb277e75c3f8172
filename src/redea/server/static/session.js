// One session. It shows what the server says, and sends commands.

import { api, follow, newId, pause } from "./api.js";
import { composer } from "./composer.js";
import { Details } from "./details.js";
import { changesDialog, rewindDialog, shareDialog } from "./dialogs.js";
import { badge, button, dollars, fill, h, redraw, toast, tokens } from "./dom.js";
import { attemptsDialog, mergeDialog } from "./merging.js";
import { requestCard, unknownCards } from "./requests.js";
import { Transcript } from "./transcript.js";

const ENDS_DRAFT = new Set(["assistant_message", "request_failed", "run_started", "run_ended", "compaction", "notice"]);
const RESUMABLE = new Set(["failed", "crashed", "interrupted", "limit"]);
const MOST_ITEMS = 3000; // beyond these, a tab that is left open starts again from the latest

export class Session {
  constructor(id, token, onChange) {
    Object.assign(this, { id, token, onChange, path: `/sessions/${encodeURIComponent(id)}`, unheard: [] });
    const rewind = (seq) => this.overview?.drivable && rewindDialog(this.path, seq, !token.session);
    this.transcript = new Transcript(this.path, rewind, (port) => this.send({ kind: "slash", name: "publish", argument: port }));
    this.details = new Details(this.path, rewind);
    this.composer = composer(id, "Message", (message) => this.say(message));
    this.parts = Object.fromEntries(["title", "copies", "request", "unknown", "unheard", "watching"].map((name) => [name, h(`div.${name}-part`)]));
    this.offline = h("p.offline", { role: "status", hidden: true }, "Reconnecting…");
    const { request, unknown, unheard, watching } = this.parts;
    const waiting = h("div.waiting", { "aria-live": "polite" }, unknown, request, unheard);
    const dock = h("div.dock.column", null, waiting, h("div.drives", null, this.composer.element), watching);
    const conversation = h("div.conversation", null, this.offline, this.transcript.element, dock);
    this.element = h("main.session", null, this.header(), h("div.panes", null, conversation, this.details.element));
    // Another process's crash leaves no event, so a running session is also asked about.
    this.timer = setInterval(() => this.overview?.standing.busy && this.refresh(), 3000);
    new ResizeObserver(() => this.details.element.offsetWidth && this.refresh()).observe(this.details.element);
    this.connect();
  }

  header() {
    const toggle = button("Details", () => toggle.setAttribute("aria-expanded", this.element.classList.toggle("detailed")), {
      style: "toggle",
      "aria-expanded": "false",
    });
    const driver = this.token.role === "driver";
    return h(
      "header.bar",
      null,
      !this.token.session && h("a.up", { href: "#", "aria-label": "All sessions" }, "‹"),
      this.parts.title,
      h(
        "div.actions",
        null,
        this.parts.copies,
        driver && [button("Changes", () => changesDialog(this.path)), button("Share", () => shareDialog(this.path, this.id))],
        toggle,
      ),
    );
  }

  connect() {
    this.stream?.abort();
    this.stream = new AbortController();
    follow(`${this.path}/view`, this.stream.signal, {
      connected: (is) => {
        this.offline.hidden = is;
        this.transcript.clearDraft();
        if (is) this.refresh();
      },
      refused: (text) => fill(this.element, h("div.welcome", null, h("p", null, text), h("a", { href: "#" }, "Back"))),
      snapshot: (page) => this.transcript.show(page),
      items: (event) => this.take(event),
      delta: (delta) => this.transcript.delta(delta),
    });
  }

  close() {
    this.stream.abort();
    clearInterval(this.timer);
  }

  take({ kind, items }) {
    if (ENDS_DRAFT.has(kind)) this.transcript.clearDraft();
    if (kind === "user_message" || kind === "rewound") this.details.treeIsStale = true;
    if (kind === "user_message" && items[0].name === this.token.name) this.heard(items[0].text);
    this.transcript.add(items);
    const crowded = this.transcript.following && this.transcript.items.length > MOST_ITEMS;
    if (kind === "rewound" || kind === "erased" || crowded) this.connect();
    if (kind === "run_ended" && this.makingWay) {
      // The interrupt has made way for a message that was to enter at the next step.
      this.makingWay = false;
      if (this.unheard.some(({ queue }) => !queue)) this.send({ kind: "resume" }).catch(() => {});
    }
    this.refresh();
  }

  interrupt() {
    this.makingWay = true;
    return this.send({ kind: "interrupt" });
  }

  heard(text) {
    this.unheard.splice(Math.max(this.unheard.findIndex((message) => message.text === text), 0), 1);
  }

  /** At once, and then at most a few times a second. */
  async refresh() {
    this.stale = true;
    if (this.refreshing) return;
    this.refreshing = true;
    while (this.stale && !this.stream.signal.aborted) {
      this.stale = false;
      try {
        const before = this.overview?.status;
        this.draw((this.overview = await api(this.path)));
        if (before !== this.overview.status) this.onChange();
        await this.details.update(this.overview);
      } catch (error) {
        if (!error.passing) toast(error.message);
      }
      await pause(300);
    }
    this.refreshing = false;
  }

  async send(command) {
    await api(`${this.path}/commands`, { id: newId(), ...command });
    this.refresh();
  }

  async say(message) {
    this.transcript.following = true;
    this.unheard.push(message);
    try {
      await this.send({ kind: "prompt", ...message });
    } catch (error) {
      this.unheard = this.unheard.filter((other) => other !== message);
      throw error;
    }
  }

  draw({ status, prompt, parent, drivable, standing }) {
    const { parts, composer } = this;
    const send = (command) => this.send(command);
    const active = standing.busy && (status === "running" || status === "waiting" || status === "idle");
    this.element.classList.toggle("drivable", drivable);
    document.title = `${status === "waiting" ? "● " : ""}${prompt.slice(0, 60)} · redea`;
    const mode = standing.planning ? "plan" : standing.mode;
    const facts = [standing.model, mode, standing.isolated && "isolated", `${tokens(standing.tokens)} / ${tokens(standing.window)}`, standing.cost && dollars(standing.cost)];
    redraw(parts.title, [prompt, status, facts], () => [
      h("h1", null, prompt || this.id),
      h("p", null, badge(status), h("span", null, facts.filter(Boolean).join(" · "))),
    ]);
    const may = () => ({ mayRead: this.token.role === "driver" && !this.token.session, mayPick: drivable && !this.token.session && !this.overview.standing.busy });
    redraw(parts.copies, [standing.attempts.length > 0, standing.isolated && drivable && !active], ([tried, mergeable]) => [
      tried && button("Attempts", () => attemptsDialog(this.overview.standing.attempts, may())),
      mergeable && button("Merge", () => mergeDialog(this.id)),
    ]);
    redraw(parts.request, standing.approvals[0] ?? null, (request) => requestCard(request, send));
    redraw(parts.unknown, standing.unknown, (unknown) => unknownCards(unknown, send));
    redraw(parts.unheard, this.unheard, (all) => all.map(({ text, queue }) => h("p.note.unheard", null, `${queue ? "Queued" : "Next"}: ${text}`)));
    redraw(parts.watching, drivable, () => {
      const why = this.token.role === "driver" ? "This session is outside the server's workspace." : "You are watching as a spectator.";
      const up = parent && [standing.is_attempt ? "An attempt of " : "A subagent of ", h("a", { href: `#${new URLSearchParams({ session: parent })}` }, parent)];
      return !drivable && h("p.note.watching", null, up || why);
    });
    composer.input.placeholder = active ? "Steer the run" : "Message";
    redraw(composer.extra, [active, RESUMABLE.has(status)], ([, resumable]) =>
      active
        ? [button("Interrupt", () => this.interrupt()), button("Queue", () => composer.send({ queue: true }), { title: "Send it once this task is done" })]
        : resumable && button("Resume", () => send({ kind: "resume" })),
    );
  }
}
