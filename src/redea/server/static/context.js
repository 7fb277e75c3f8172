// What the model is given: the request of any reply, and what each compaction replaced.

import { api } from "./api.js";
import { actions, note, preformatted, quiet, reporting, wideDialog } from "./controls.js";
import { fill, h } from "./dom.js";

async function requestDialog(session, steps) {
  const options = steps
    .map(({ seq }, n) => h("option", { value: seq }, `Reply ${n + 1}`))
    .reverse();
  const which = h(
    "select",
    { "aria-label": "Which request", onchange: () => reporting(show) },
    options,
  );
  const shown = h("div");
  async function show() {
    const { model, body, exact } = await api(`${session.path}/request?seq=${which.value}`);
    const about = `To ${model}.${exact ? "" : " It is rebuilt, and differs from what was sent."}`;
    fill(shown, note(about), preformatted(JSON.stringify(JSON.parse(body), null, 2), "growing"));
  }
  await show();
  wideDialog("Request", which, shown);
}

export async function compactionDialog(session, seq) {
  const { summary, replaced } = await api(`${session.path}/compactions/${seq}`);
  const side = (title, text) =>
    h("div.attempt", null, h("h3", null, title), preformatted(text, "growing"));
  wideDialog(
    "Compaction",
    h("div.attempts", null, side("The model now has", summary), side("In place of", replaced)),
  );
}

export function contextRows(session, compactions, steps) {
  const compaction = (seq, n) => {
    const undo = () => session.send({ kind: "compact", undo: true, compaction: seq });
    const label = n === compactions.length - 1 ? "Undo" : "Undo, with later ones";
    const controls = actions(
      quiet("Read", () => compactionDialog(session, seq)),
      quiet(label, undo, "drives"),
    );
    return h("li.work", null, `Compaction ${n + 1}`, controls);
  };
  const requests =
    steps.length > 0 &&
    h("li.work", null, actions(quiet("Show a request", () => requestDialog(session, steps))));
  return [...compactions.map(compaction), requests].filter(Boolean);
}
