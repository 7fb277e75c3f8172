// The panel beside a transcript: plots, to-dos, subagents, jobs and branches.

import { api } from "./api.js";
import { button, count, dollars, fill, h, redraw, svg, tokens } from "./dom.js";

const [WIDTH, HEIGHT, POINTS] = [280, 52, 280];
const MARKS = { open: "○", doing: "◐", done: "●" };

function plot(title, total, values, format, top = values.reduce((a, b) => Math.max(a, b), 0)) {
  const points = Math.min(Math.max(values.length, 2), POINTS);
  const stepAt = (share) => Math.round(Math.min(Math.max(share, 0), 1) * (values.length - 1));
  const line = Array.from({ length: points }, (_, n) => {
    const share = n / (points - 1);
    return `${(share * WIDTH).toFixed(1)},${(HEIGHT - (values[stepAt(share)] / (top || 1)) * (HEIGHT - 3)).toFixed(1)}`;
  }).join(" ");
  const latest = format(total);
  const figure = h("b", null, latest);

  function onpointermove(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const step = stepAt((event.clientX - left) / width);
    fill(figure, `step ${step + 1}: ${format(values[step])}`);
  }

  const shape = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  return h(
    "figure",
    null,
    h("figcaption", null, h("span", null, title), figure),
    svg(
      "svg",
      { ...shape, "aria-label": `${title} by step, now ${latest}`, onpointermove, onpointerleave: () => fill(figure, latest) },
      svg("polygon", { points: `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}` }),
      svg("polyline", { points: line }),
    ),
  );
}

// The curves are this session's own replies. The figures are the server's, as the header shows them.
function plots(steps, { tokens: context, spent }) {
  let sum = 0;
  const { input, cache_read } = spent.usage;
  return [
    plot("Context", context, steps.map((step) => step.input), (n) => `${tokens(n)} tokens`),
    steps.some((step) => step.cost !== null) && plot("Cost", spent.cost, steps.map((step) => (sum += step.cost ?? 0)), dollars),
    plot("Cache hits", cache_read / (input || 1), steps.map((step) => step.cached / (step.input || 1)), (n) => `${Math.round(n * 100)}%`, 1),
  ];
}

const section = (title, rows) => rows.length > 0 && h("section", null, h("h2", null, title), h("ul", null, rows));

function work({ todos, jobs, subagents, goal }) {
  const subagent = ({ id, steps, cost }) =>
    h(
      "li",
      null,
      h("a", { href: `#${new URLSearchParams({ session: id })}` }, id.split(".").at(-1)),
      h("span.note", null, `${count(steps, "step")} · ${dollars(cost)}`),
    );
  const todo = ({ text, status }) => h("li.todo", { "data-status": status }, h("i", { role: "img", "aria-label": status }, MARKS[status]), text);
  return [
    section("Goal", goal ? [h("li", null, goal)] : []),
    section("To do", todos.map(todo)),
    section("Subagents", subagents.map(subagent)),
    section("Jobs", jobs.map((job) => h("li", null, h("code", null, job.command), h("span.note", null, job.ending || "running")))),
  ];
}

export class Details {
  constructor(path, onRewind) {
    Object.assign(this, { path, onRewind, steps: [], treeIsStale: true });
    this.parts = { plots: h("section"), work: h("div"), tree: h("section") };
    this.element = h("aside.details", { "aria-label": "Details" }, Object.values(this.parts));
  }

  async update({ standing, subagents }) {
    const { todos, jobs, goal, spent } = standing;
    if (!this.element.offsetWidth) return; // it is closed, and the rest reads the whole log
    redraw(this.parts.work, { todos, jobs, subagents, goal }, work);
    const more = await api(`${this.path}/steps?after=${this.steps.at(-1)?.seq ?? 0}`);
    this.steps = this.steps.concat(more);
    const figures = () => [h("h2", null, count(spent.steps, "step")), plots(this.steps, standing)];
    if (this.steps.length) redraw(this.parts.plots, [this.steps.length, standing.tokens, spent.steps, spent.cost], figures);
    if (!this.treeIsStale) return;
    this.treeIsStale = false;
    const tree = await api(`${this.path}/branches`);
    redraw(this.parts.tree, tree, () => [h("h2", null, "Branches"), this.branch(tree[0], tree)]);
  }

  branch(branch, tree) {
    const { first, last, parent, current, prompts } = branch;
    const go = (label, seq, title) => button(label, () => this.onRewind(seq), { style: "quiet", title });
    const grown = tree.filter((other) => other.parent >= first && other.parent <= last);
    const rows = [
      ...prompts.map(([seq, text]) => [seq, go(text, seq - 1, "Go back to before this message")]),
      ...grown.map((other) => [other.parent + 0.5, this.branch(other, tree)]),
    ];
    return h(
      "div.branch",
      { "aria-current": current && "true" },
      h("p.note", null, parent ? `From event ${parent}` : "First branch", current && " · current"),
      rows.sort((a, b) => a[0] - b[0]).map(([, row]) => row),
      !current && h("div.drives", null, go("↩ Return to its end", last, "Go back to the end of this branch")),
    );
  }
}
