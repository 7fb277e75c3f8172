// The top of a session: its title and figures, the links to its views, and what acts on all of it.

import { badge, button } from "./controls.js";
import { h, redraw } from "./dom.js";
import { joined, linkTo } from "./format.js";
import { attemptsDialog } from "./merging.js";
import { nameDialog } from "./settings.js";
import { shareDialog } from "./share.js";

const VIEWS = { conversation: "Chat", changes: "Changes", details: "Details" };

export const backLink = () => h("a.up", { href: "#", "aria-label": "All sessions" }, "‹");

export class Header {
  title = h("div.title");
  views = h("nav.views", { "aria-label": "Views" });
  actions = h("div.actions");

  constructor(session) {
    this.session = session;
    this.element = h(
      "header.bar",
      null,
      !session.me.token.session && backLink(),
      this.title,
      this.views,
      this.actions,
    );
  }

  draw({ status, prompt, standing, figures }) {
    const { session } = this;
    const title = standing.name || prompt || session.id;
    document.title = `${status === "waiting" ? "● " : ""}${title.slice(0, 60)} · redea`;
    const facts = joined(
      `cost ${figures.cost}`,
      `context ${figures.context}`,
      standing.isolated && "isolated",
      session.id,
    );
    redraw(this.title, [title, status, facts, standing.source], () => [
      h("h1", { title }, title),
      h(
        "p",
        null,
        badge(status),
        standing.source && this.source(standing.source),
        h("span", null, facts),
      ),
    ]);
    const views = Object.keys(VIEWS).filter((view) => view !== "changes" || session.isDriver);
    redraw(this.views, session.view, () => views.map((view) => this.link(view)));
    redraw(this.actions, standing.attempts.length > 0, (hasAttempts) => [
      hasAttempts && button("Attempts", () => attemptsDialog(session)),
      session.isDriver && button("Rename", () => nameDialog(session), { style: "quiet.drives" }),
      session.isDriver && button("Share", () => shareDialog(session), { style: "quiet" }),
    ]);
  }

  source(id) {
    return (
      !this.session.me.token.session && h("a", { href: linkTo({ session: id }) }, `fork of ${id}`)
    );
  }

  link(view) {
    const { id, view: current } = this.session;
    const href = linkTo(view === "conversation" ? { session: id } : { session: id, view });
    return h(`a.to-${view}`, { href, "aria-current": view === current && "page" }, VIEWS[view]);
  }
}
