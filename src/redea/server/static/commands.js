// What the message box does with a text: a message, an answer, a `!` command or a slash command.

import { api } from "./api.js";
import { compactionDialog } from "./context.js";
import { dialog, download, listing, preformatted, wideDialog } from "./controls.js";
import { linkTo } from "./format.js";
import { mergeDialog } from "./merging.js";
import { fork, rewindDialog } from "./rewind.js";
import { modeOf, nameDialog } from "./settings.js";
import { permissionsDialog } from "./work.js";

export const SLASH = /^\/([\w:.-]+)(?:\s+(.*))?$/s;

const report = (title, topic) => async (session) =>
  wideDialog(title, preformatted(await api(`${session.path}/reports/${topic}`)));
const view = (name) => (session) => {
  location.hash = linkTo({ session: session.id, view: name });
};

function setMode(session, name) {
  if (!name) return session.chooseSettings();
  const { modes } = session.me;
  const mode = modes.find((one) => one.name === name);
  if (!mode) throw new Error(`Choose a mode from ${modes.map((one) => one.name).join(", ")}.`);
  return session.change(mode.changes);
}

async function plan(session, task) {
  const isLeaving = modeOf(session.standing) === "plan" && !task;
  await setMode(session, isLeaving ? session.standing.mode : "plan");
  if (task) await session.say({ text: task });
}

async function goal(session, text) {
  if (!text)
    throw new Error(`${session.standing.goal || "No goal is set."} Use /goal TEXT, or /goal off.`);
  await session.change([{ goal: "" }]); // a goal that was met stays met until it has been dropped
  if (text === "off") return;
  await session.change([{ goal: text }]);
  await session.say({ text });
}

function set(session, pair) {
  if (!pair) return report("Settings", "settings")(session);
  const [, key, text] = pair.match(/^([^=]+?)\s*=\s*(.*)$/s) ?? [];
  if (!key) throw new Error("/set takes KEY=VALUE, such as /set context.window=20000.");
  let value;
  try {
    value = JSON.parse(text);
  } catch {
    value = text;
  }
  return session.change([{ [key]: value }]);
}

function eventNumber(given) {
  if (!/^\d+$/.test(given)) throw new Error("Give the number of an event, as /tree shows them.");
  return Number(given);
}

function rewind(session, given) {
  if (given) return rewindDialog(session, eventNumber(given));
  const last = session.transcript.items.findLast(({ type }) => type === "user");
  if (!last) throw new Error("There is no message to go back to.");
  rewindDialog(session, last.parent, { message: last.text });
}

function compact(session, given) {
  // As in the terminal, `show` and `undo` may be followed by the number of a compaction's event.
  const [, action, seq] = given.match(/^(show|undo)(?:\s+(\S+))?$/) ?? [];
  if (!action) return session.send({ kind: "compact", focus: given });
  const compaction = seq ? eventNumber(seq) : session.standing.compactions.at(-1);
  if (!compaction) throw new Error("No compaction is in effect.");
  if (action === "show") return compactionDialog(session, compaction);
  return session.send({ kind: "compact", undo: true, compaction });
}

async function exportConversation(session) {
  download(`redea-${session.id}.md`, new Blob([await api(`${session.path}/reports/markdown`)]));
}

async function help(session) {
  const lines = (commands) => Object.entries(commands).map(([name, text]) => `/${name}: ${text}`);
  const builtIn = Object.fromEntries(
    Object.entries(COMMANDS).map(([name, [, text]]) => [name, text]),
  );
  const keys = [
    "Enter: send",
    "Shift+Enter: new line",
    "/: go to the message box",
    "!command: run it in the sandbox",
  ];
  const own = await api(`${session.path}/names/commands`);
  dialog("Help", listing("Keys", keys), listing("Commands", lines({ ...own, ...builtIn })));
}

/** A command that stands for a prompt. One of the user's own with that name comes first. */
const prompting = (command) => async (session, argument) => {
  if (Object.hasOwn(await api(`${session.path}/names/commands`), command)) {
    return session.send({ kind: "slash", name: command, argument });
  }
  return session.say({ text: await api(`/prompt?${new URLSearchParams({ command, argument })}`) });
};

const COMMANDS = {
  compact: [compact, "Summarise older messages, with a focus if given; or `show`, `undo`"],
  context: [view("details"), "Show the size of the context"],
  cost: [view("details"), "Show cost and cache hits"],
  diff: [view("changes"), "Review this session's changes"],
  export: [exportConversation, "Download the conversation as Markdown"],
  fork: [
    (session, given) => fork(session, given ? eventNumber(given) : null),
    "Go on in a copy of this session",
  ],
  goal: [goal, "Work until a judge finds that this holds; or `off`"],
  help: [help, "List the commands and keys"],
  init: [prompting("init"), "Write an AGENTS.md for this project"],
  jobs: [view("details"), "Show background jobs"],
  mcp: [report("MCP servers", "mcp"), "List MCP servers"],
  merge: [(session) => mergeDialog(session.id), "Bring a copy's work into the real folder"],
  mode: [setMode, "Change what runs without a question"],
  model: [
    (session, name) => (name ? session.change([{ "model.name": name }]) : session.chooseSettings()),
    "Change the model",
  ],
  name: [
    (session, name) => (name ? session.rename(name) : nameDialog(session)),
    "Name this session",
  ],
  new: [() => location.assign("#"), "Start a new session"],
  permissions: [permissionsDialog, "Show the rules in force, and take a grant back"],
  plan: [plan, "Change nothing until you approve a plan"],
  publish: [(session, port) => session.publish(port), "Open a port of the sandbox: PORT"],
  review: [prompting("review"), "Review the uncommitted changes, or what you name"],
  rewind: [rewind, "Go back to before the last message, or to an event"],
  set: [set, "Change a setting for this session: KEY=VALUE"],
  tree: [report("Branches", "tree"), "Show the branches that rewinds have made"],
  undo: [rewind, "Take back the last message and all that it caused"],
};

async function runSlash(session, id, name, argument) {
  if (Object.hasOwn(COMMANDS, name)) return COMMANDS[name][0](session, argument);
  const own = await api(`${session.path}/names/commands`);
  if (!(Object.hasOwn(own, name) || name.startsWith("mcp__"))) {
    throw new Error(`The page has no command /${name}. /help lists them.`);
  }
  return session.send({ id, kind: "slash", name, argument });
}

export function submit(session, message) {
  const { id, images } = message;
  const text = message.text.trim();
  const [, name, argument = ""] = text.match(SLASH) ?? [];
  const [, marks, command] = text.match(/^(!!?)\s*(\S.*)$/s) ?? [];
  const question = !message.queue && session.question;
  if (!(name || command || question)) return session.say(message);
  if (images.length) throw new Error("A picture can go only with a message. Remove it first.");
  if (name) return runSlash(session, id, name, argument);
  if (command) return session.send({ id, kind: "shell", command, outside: marks === "!!" });
  return session.send({ id, kind: "approve", request: question.seq, answer: text });
}

export function hintFor(text) {
  if (text.startsWith("!!")) return "Runs outside the sandbox, and the model sees its output.";
  if (text.startsWith("!")) return "Runs in the sandbox, and the model sees its output.";
  const [, start, gap] = text.match(/^\/([\w:.-]*)(\s|$)/) ?? [];
  if (start === undefined) return "";
  const names = Object.keys(COMMANDS).filter((name) =>
    gap ? name === start : name.startsWith(start),
  );
  return names.length === 1
    ? `/${names[0]}: ${COMMANDS[names[0]][1]}`
    : names.map((name) => `/${name}`).join("  ");
}
