// The list of sessions and batches, with its search.

import { api } from "./api.js";
import { tally } from "./batch.js";
import { badge, button, note } from "./controls.js";
import { h, redraw } from "./dom.js";
import { ago, joined, linkTo } from "./format.js";
import { notifyButton, notifyOfChanges } from "./notify.js";
import { brand } from "./signin.js";
import { signOut } from "./token.js";

const PAGE = 50;
const MOST = 1000;
const BATCHES = 5;
const EVERY = 2000;

function entry(place, isCurrent, title, ...rest) {
  const attributes = { href: linkTo(place), "aria-current": isCurrent && "page" };
  return h("a", attributes, h("span.prompt", null, title), rest);
}

export class Sidebar {
  limit = PAGE;
  place = {}; // what the page shows
  list = h("div.sessions");
  asked = 0;

  constructor(me) {
    this.me = me;
    const label = "Search sessions";
    const oninput = () => this.refresh();
    this.search = h("input.search", {
      type: "search",
      "aria-label": label,
      placeholder: label,
      maxlength: 200,
      oninput,
    });
    const leave = button("Sign out", () => signOut("You are signed out."), { style: "quiet" });
    this.element = h(
      "nav.sidebar",
      { "aria-label": "Sessions" },
      button(
        "Skip the list",
        () => document.querySelector("main :is(a, button, textarea)")?.focus(),
        { style: "skip" },
      ),
      h("header", null, brand(), me.new_session && h("a.button.new", { href: "#" }, "New session")),
      this.search,
      this.list,
      h("footer", null, h("span", { title: me.token.role }, me.token.name), notifyButton(), leave),
    );
    this.timer = setInterval(() => this.isLoading || this.refresh(), EVERY);
  }

  close() {
    clearInterval(this.timer);
  }

  async refresh() {
    const ticket = ++this.asked;
    const search = this.search.value.trim();
    this.isLoading = true;
    try {
      const [all, matching, batches] = await Promise.all([
        api(`/sessions?limit=${this.limit}`),
        search && api(`/sessions?${new URLSearchParams({ limit: this.limit, search })}`),
        this.me.new_session && !search ? api("/batches") : [],
      ]);
      if (ticket !== this.asked) return; // a later request has overtaken this one
      if (this.known)
        notifyOfChanges(this.known, all.sessions, document.hasFocus() && this.place.session);
      this.known = all.sessions;
      this.draw(matching || all, batches.slice(0, BATCHES), search);
    } catch {
      // The next turn asks again, and the open session says that the server is away.
    } finally {
      this.isLoading = false;
    }
  }

  draw({ sessions, next }, batches, search) {
    const rows = sessions.map((row) => ({ ...row, updated: ago(row.updated) }));
    const more = () => {
      this.limit = Math.min(this.limit + PAGE, MOST);
      return this.refresh();
    };
    redraw(this.list, [rows, batches, this.place, search], () => [
      batches.map(({ name, statuses }) =>
        entry(
          { batch: name },
          name === this.place.batch,
          `Batch ${name}`,
          h("span.facts", null, tally(statuses)),
        ),
      ),
      rows.map((row) => this.row(row)),
      !rows.length &&
        note(
          search ? "No session's name, id or first message has these words." : "No sessions yet.",
        ),
      next && this.limit < MOST && button("Show more", more, { style: "quiet" }),
    ]);
  }

  row({ id, name, prompt, status, updated, source, isolated, workspace, repo }) {
    const folder = repo ?? (workspace === this.me.new_session?.workspace ? "" : workspace);
    const facts = joined(source ? "fork" : isolated && "isolated", folder.split("/").at(-1), id);
    const line = [badge(status), h("span.facts", null, facts), h("span.when", null, updated)];
    return entry({ session: id }, id === this.place.session, name || prompt || id, line);
  }
}
