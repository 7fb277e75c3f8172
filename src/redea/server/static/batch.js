// A batch of the fleet's tasks: the table that a reviewer reads.

import { api } from "./api.js";
import { badge, button, count, dollars, fill, h, redraw } from "./dom.js";

const COLUMNS = ["Task", "Repository", "Outcome", "Check", "Change", "Cost", "Branch"];
const CHECK_TONES = { passed: "good", edited: "warning", failed: "bad" };
const UNFINISHED = ["queued", "running", "paused", "waiting"];
const STOPPED = ["failed", "limit", "interrupted"];

const size = ({ files, added, removed }) => (files ? `${count(files, "file")} +${added} −${removed}` : "no change");

export const tally = (statuses) =>
  Object.entries(statuses)
    .map(([status, number]) => `${number} ${status}`)
    .join(", ");

function taskRow({ id, prompt, repo, status, check, change, cost, branch, note }) {
  const cell = (...children) => h("td", null, children);
  return h(
    "tr",
    null,
    h("th", { scope: "row" }, h("a", { href: `#${new URLSearchParams({ session: id })}`, title: prompt }, id)),
    h("td", { title: repo }, repo.split(/[/:]/).filter(Boolean).slice(-2).join("/")),
    cell(badge(status), status !== "done" && note && h("p.note", null, note)),
    cell(check && h("span.note", { "data-status": CHECK_TONES[check] }, check)),
    cell(change && size(change)),
    cell(dollars(cost)),
    cell(branch && h("code", null, branch)),
  );
}

export class Batch {
  constructor(name) {
    this.batch = name;
    this.element = h("main.batch");
    this.path = `/batches/${encodeURIComponent(name)}`;
    this.timer = setInterval(() => document.hidden || this.refresh(), 2000);
    document.title = `${name} · redea`;
    this.refresh();
  }

  close() {
    clearInterval(this.timer);
  }

  async refresh() {
    try {
      const found = await api(this.path);
      redraw(this.element, found, () => this.draw(found));
    } catch (error) {
      if (!error.passing) fill(this.element, h("p.note", { role: "alert" }, error.message));
    }
  }

  draw({ name, tasks, statuses, cost }) {
    const has = (wanted) => wanted.some((status) => statuses[status]);
    const action = (label, verb) => button(label, () => api(`${this.path}/${verb}`, {}).then(() => this.refresh()));
    const head = h("thead", null, h("tr", null, COLUMNS.map((title) => h("th", { scope: "col" }, title))));
    return [
      h(
        "header.bar",
        null,
        h("a.up", { href: "#", "aria-label": "All sessions" }, "‹"),
        h("div.title-part", null, h("h1", null, `Batch ${name}`), h("p", null, `${tally(statuses)} · ${dollars(cost)}`)),
        h("div.actions", null, has(STOPPED) && action("Retry stopped tasks", "resume"), has(UNFINISHED) && action("Stop batch", "interrupt")),
      ),
      h("div.rows", { tabindex: 0, role: "region", "aria-label": "Tasks" }, h("table", null, head, h("tbody", null, tasks.map(taskRow)))),
    ];
  }
}
