// Where a new session begins.

import { api } from "./api.js";
import { SLASH } from "./commands.js";
import { Composer } from "./composer.js";
import { button, note } from "./controls.js";
import { fill, h } from "./dom.js";
import { joined, linkTo } from "./format.js";
import { modeOf, settingsDialog } from "./settings.js";

/** The message that a text stands for. Only two commands can come before a session. */
async function firstMessage(text) {
  const [, command, argument = ""] = text.trim().match(SLASH) ?? [];
  if (!(command || text.trim().startsWith("!"))) return text;
  const isPrompt = ["init", "review"].includes(command);
  if (!isPrompt || Object.hasOwn(await api("/names/commands"), command))
    throw new Error("A session begins with a message. This command works after that.");
  return api(`/prompt?${new URLSearchParams({ command, argument })}`);
}

export function welcome(me) {
  const fresh = me.new_session;
  if (!fresh) return h("main.welcome", null, h("h1", null, "Choose a session to watch"));
  const chosen = { model: fresh.model, mode: modeOf(fresh) };
  let settings = {};

  async function start({ id, text, images }) {
    const prompt = await firstMessage(text);
    const isolate = own.checked && !fresh.isolated ? { isolate: true } : {};
    await api("/sessions", { id, prompt, images, settings: { ...settings, ...isolate } });
    location.hash = linkTo({ session: id });
  }

  async function change(changes, now) {
    const values = Object.assign({}, settings, ...changes);
    await api("/settings/check", { values });
    settings = values;
    Object.assign(chosen, now);
    fill(setUp, joined(chosen.model, chosen.mode));
  }

  const open = () =>
    settingsDialog({ ...chosen, modes: me.modes, models: "/names/models" }, change);
  const setUp = button(joined(chosen.model, chosen.mode), open, {
    style: "quiet.set-up",
    title: "Model and mode",
  });
  const own = h("input", { type: "checkbox", checked: fresh.isolated, disabled: fresh.isolated });
  const composer = new Composer("new", "Describe the task", start);
  fill(composer.go, "Start");
  composer.tools.append(setUp);
  return h(
    "main.welcome",
    null,
    h("h1", null, "What should be done?"),
    composer.element,
    h(
      "div.where",
      null,
      note(`In ${fresh.workspace.split("/").at(-1)}`),
      h("label.note", null, own, " Work in a copy, and merge later"),
    ),
  );
}
