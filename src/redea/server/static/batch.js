// A batch of the fleet's tasks: the table that a reviewer reads.

import { api } from "./api.js";
import { actions, badge, button, note } from "./controls.js";
import { counts } from "./diff.js";
import { h, redraw } from "./dom.js";
import { count, dollars, joined, linkTo } from "./format.js";
import { backLink } from "./header.js";

const COLUMNS = ["Task", "Outcome", "Check", "Change", "Cost", "Branch"];
const CHECKS = {
  passed: ["good", "The check passed"],
  edited: ["warning", "The check passed, but the task changed files that it ran"],
  failed: ["bad", "The check failed"],
};
const UNFINISHED = ["queued", "running", "paused", "waiting"];
const STOPPED = ["failed", "limit", "interrupted"];
const EVERY = 2000;

export const tally = (statuses) =>
  Object.entries(statuses)
    .map(([status, number]) => `${number} ${status}`)
    .join(", ");

function changeOf(id, change) {
  if (!change.files) return h("span.note", null, "no change");
  return [
    h("a", { href: linkTo({ session: id, view: "changes" }) }, count(change.files, "file")),
    " ",
    counts(change),
  ];
}

function taskRow({ id, prompt, repo, status, check, change, cost, branch, note: said }) {
  const name = repo.split(/[/:]/).filter(Boolean).slice(-2).join("/");
  const about = h("p.note.about", { title: `${repo}\n${prompt}` }, joined(name, prompt));
  const [tone, meaning] = CHECKS[check] ?? [];
  return h(
    "tr",
    null,
    h("th", { scope: "row" }, h("a", { href: linkTo({ session: id }) }, id), about),
    h(
      "td.outcome",
      null,
      badge(status),
      status !== "done" && said && h("p.note", { title: said }, said),
    ),
    h("td.check", null, check && h("span.note", { "data-status": tone, title: meaning }, check)),
    h("td", null, change && changeOf(id, change)),
    h("td.cost", null, dollars(cost)),
    h("td", null, branch && h("code", null, branch)),
  );
}

export class Batch {
  title = h("div.title");
  actions = actions();
  rows = h("div.rows", { tabindex: 0, role: "region", "aria-label": "Tasks" });
  element = h(
    "main.batch",
    null,
    h("header.bar", null, backLink(), this.title, this.actions),
    this.rows,
  );

  constructor(name) {
    this.path = `/batches/${encodeURIComponent(name)}`;
    this.timer = setInterval(() => document.hidden || this.refresh(), EVERY);
    document.title = `${name} · redea`;
    this.refresh();
  }

  close() {
    clearInterval(this.timer);
  }

  async refresh() {
    try {
      this.draw(await api(this.path));
    } catch (error) {
      if (!error.transient)
        redraw(this.rows, error.message, (text) => h("div.welcome", null, note(text)));
    }
  }

  draw({ name, tasks, statuses, cost }) {
    const facts = joined(count(tasks.length, "task"), tally(statuses), dollars(cost));
    redraw(this.title, facts, () => [
      h("h1", null, `Batch ${name}`),
      h("p", null, h("span", null, facts)),
    ]);
    const has = (wanted) => wanted.some((status) => statuses[status]);
    const action = (label, verb) =>
      button(label, () => api(`${this.path}/${verb}`, {}).then(() => this.refresh()));
    redraw(this.actions, [has(STOPPED), has(UNFINISHED)], ([mayRetry, mayStop]) => [
      mayRetry && action("Retry stopped tasks", "resume"),
      mayStop && action("Stop batch", "interrupt"),
    ]);
    const head = h(
      "tr",
      null,
      COLUMNS.map((title) => h(title === "Cost" ? "th.cost" : "th", { scope: "col" }, title)),
    );
    redraw(this.rows, tasks, () =>
      h("table", null, h("thead", null, head), h("tbody", null, tasks.map(taskRow))),
    );
  }
}
