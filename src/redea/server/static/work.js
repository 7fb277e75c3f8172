// Work under way: to-dos, subagents and jobs with their controls, and the grants that it has.

import { api, pause } from "./api.js";
import {
  actions,
  button,
  dialog,
  field,
  note,
  preformatted,
  quiet,
  wideDialog,
} from "./controls.js";
import { h, redraw } from "./dom.js";
import { count, dollars, joined, linkTo } from "./format.js";
import { mergeDialog } from "./merging.js";

const MARKS = { open: "○", doing: "◐", done: "●" };
const EVERY = 1000;

export function todoList(todos) {
  const row = ({ text, status }) =>
    h(
      "li.todo",
      { "data-status": status },
      h("i", { role: "img", "aria-label": status }, MARKS[status]),
      text,
    );
  return h("ul.todos", null, todos.map(row));
}

/** A dialog whose text is fetched again for as long as it is open and `isGrowing`. */
async function outputDialog(title, path, isGrowing, ...more) {
  const shown = preformatted("", "growing");
  const show = (text) => redraw(shown, text, () => text || "(no output)");
  show(await api(path));
  const box = wideDialog(title, shown, more);
  shown.scrollTo(0, shown.scrollHeight);
  for (let goesOn = isGrowing(); goesOn && box.open; ) {
    await pause(EVERY);
    goesOn = isGrowing();
    const text = await api(path).catch(() => null);
    const isAtEnd = shown.scrollHeight - shown.scrollTop - shown.clientHeight < 20;
    if (text !== null) show(text);
    if (isAtEnd) shown.scrollTo(0, shown.scrollHeight);
  }
}

export function runningOutput(session) {
  // The route gives whichever command is running, so stop asking once another has begun.
  const since = session.standing.activity?.since;
  const isRunning = () =>
    session.standing.can_background && session.standing.activity?.since === since;
  return outputDialog("Output so far", `${session.path}/command/output`, isRunning);
}

function jobDialog(session, { number, takes_input, ending }) {
  const write = (input) => session.send({ kind: "job", job: number, action: "write", input });
  async function sendLine() {
    await write(`${typed.value}\n`);
    typed.value = "";
  }
  const typed = field("Input", () => send.click());
  const send = button("Send line", sendLine);
  const mayWrite = takes_input && !ending && !session.overview.restriction;
  const input =
    mayWrite &&
    actions(
      typed,
      send,
      button("End input", () => write("")),
    );
  const isRunning = () => session.standing.jobs.some((job) => job.number === number && !job.ending);
  return outputDialog(`Job ${number}`, `${session.path}/jobs/${number}/output`, isRunning, input);
}

export function jobRow(session, job) {
  const { number, command, ending } = job;
  const look = () => session.say({ text: `Look at how job ${number} ended, and deal with it.` });
  const stop = () => session.send({ kind: "job", job: number, action: "stop" });
  return h(
    "li.work",
    null,
    h("code", { title: command }, command),
    note(`Job ${number} ${ending || "is running"}`),
    session.isDriver &&
      actions(
        quiet("Output", () => jobDialog(session, job)),
        ending ? quiet("Have the model look", look, "drives") : quiet("Stop", stop, "drives"),
      ),
  );
}

export function subagentRow(session, { id, name, task, state, steps, cost }) {
  const tell = (action, fields) =>
    session.send({ kind: "subagent", subagent: id, action, ...fields });
  function steer() {
    const typed = field("Message to the subagent", () => send.click());
    const send = button(
      "Send",
      () => tell("steer", { text: typed.value }).then(() => box.close()),
      { style: "primary" },
    );
    const box = dialog("Steer the subagent", note(task), actions(typed, send));
    typed.focus();
  }
  const merge = () => mergeDialog(id, { isChild: true, title: "Merge the subagent's files" });
  return h(
    "li.work",
    null,
    h(
      "a",
      { href: linkTo({ session: id }), title: task },
      task || name || "A subagent of another branch",
    ),
    note(joined(state, count(steps, "step"), cost > 0 && dollars(cost))),
    actions(
      state === "working" && [
        quiet("Steer", steer, "drives"),
        quiet("Stop", () => tell("stop"), "drives"),
      ],
      state === "stopped" && [
        quiet("Go on", () => tell("resume"), "drives"),
        quiet("Merge its files", merge, "rewinds"),
      ],
    ),
  );
}

export async function permissionsDialog(session) {
  const [report, grants] = await Promise.all([
    api(`${session.path}/reports/permissions`),
    api(`${session.path}/names/grants`),
  ]);
  function row([rule, span]) {
    const revoke = () => session.send({ kind: "revoke", rule }).then(() => box.close());
    return h(
      "li",
      null,
      h("span", null, `${rule}, in ${span}`),
      !session.overview.restriction && quiet("Revoke", revoke),
    );
  }
  const box = wideDialog(
    "Permissions",
    preformatted(report),
    h("ul.shares", null, Object.entries(grants).map(row)),
  );
}
