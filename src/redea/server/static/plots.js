// A session's figures, each above a plot of its own replies.

import { note } from "./controls.js";
import { fill, h, svg } from "./dom.js";
import { count, dollars, tokens } from "./format.js";

const [WIDTH, HEIGHT] = [280, 40];

function plot(values, format, top = values.reduce((a, b) => Math.max(a, b), 0)) {
  if (values.length < 2 || !top) return null;
  const points = Math.min(values.length, WIDTH);
  const stepAt = (share) => Math.round(Math.min(Math.max(share, 0), 1) * (values.length - 1));
  const line = Array.from({ length: points }, (_, n) => {
    const share = n / (points - 1);
    return `${(share * WIDTH).toFixed(1)},${(HEIGHT - (values[stepAt(share)] / top) * (HEIGHT - 3)).toFixed(1)}`;
  }).join(" ");
  const label = h("p.axis", null, "by reply");

  function onpointermove(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const step = stepAt((event.clientX - left) / width);
    fill(label, `reply ${step + 1}: ${format(values[step])}`);
  }

  const shape = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const area = svg("polygon", { points: `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}` });
  const onpointerleave = () => fill(label, "by reply");
  return [
    svg(
      "svg",
      { ...shape, onpointermove, onpointerleave },
      area,
      svg("polyline", { points: line }),
    ),
    label,
  ];
}

const figure = (title, value, ...rest) =>
  h("figure", null, h("figcaption", null, h("span", null, title), h("b", null, value)), rest);

export function figuresWithPlots(figures, total, steps) {
  const share = figures.subagent_cost && note(`${figures.subagent_cost} of it by subagents`);
  const hits = steps.map((step) => step.cached / (step.input || 1));
  return [
    h("h2", null, count(total, "step")),
    figure(
      "Cost",
      figures.cost,
      share,
      plot(
        steps.map((step) => step.cost ?? 0),
        dollars,
      ),
    ),
    figure(
      "Context now",
      figures.context,
      plot(
        steps.map((step) => step.input),
        (n) => `${tokens(n)} tokens`,
      ),
    ),
    figure(
      "Cache hits",
      figures.cache_hits,
      plot(hits, (n) => `${Math.round(n * 100)}%`, 1),
    ),
  ];
}
