// The panel beside a transcript: figures, to-dos, subagents, jobs, context and branches.

import { api } from "./api.js";
import { Branches } from "./branches.js";
import { contextRows } from "./context.js";
import { h, redraw } from "./dom.js";
import { figuresWithPlots } from "./plots.js";
import { jobRow, subagentRow, todoList } from "./work.js";

const section = (title, rows) => rows.length > 0 && [h("h2", null, title), h("ul", null, rows)];

export class Details {
  steps = [];

  constructor(session) {
    this.session = session;
    this.branches = new Branches(session);
    this.parts = Object.fromEntries(
      ["figures", "plan", "subagents", "jobs", "context"].map((name) => [name, h("section")]),
    );
    const attributes = { tabindex: 0, role: "region", "aria-label": "Details" };
    this.element = h("div.details", attributes, Object.values(this.parts), this.branches.element);
  }

  async draw({ standing, figures, subagents }) {
    if (!this.element.offsetWidth) return; // it is closed, and what follows reads the whole log
    const { session, parts } = this;
    const { todos, goal, spent, compactions } = standing;
    redraw(parts.plan, [goal, todos], () => [
      section("Goal", goal ? [h("li", null, goal)] : []),
      todos.length > 0 && [h("h2", null, "To do"), todoList(todos)],
    ]);
    redraw(parts.subagents, subagents, () =>
      section(
        "Subagents",
        subagents.map((one) => subagentRow(session, one)),
      ),
    );
    const jobs = standing.jobs.filter((job) => !job.subagent);
    redraw(parts.jobs, jobs, () =>
      section(
        "Jobs",
        jobs.map((job) => jobRow(session, job)),
      ),
    );
    if (spent.steps !== this.counted) {
      this.steps = this.steps.concat(
        await api(`${session.path}/steps?after=${this.steps.at(-1)?.seq ?? 0}`),
      );
      // The overview can count a reply a moment before the log has it.
      if (this.steps.length >= spent.steps - spent.subagent_steps) this.counted = spent.steps;
    }
    const { steps } = this;
    redraw(parts.figures, [figures, spent.steps, steps.length], () =>
      figuresWithPlots(figures, spent.steps, steps),
    );
    redraw(
      parts.context,
      [compactions, steps.length],
      () =>
        session.isDriver &&
        section("What the model is given", contextRows(session, compactions, steps)),
    );
    await this.branches.draw();
  }
}
