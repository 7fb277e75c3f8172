// The dialogs for a session's model, mode and name.

import { api } from "./api.js";
import { actions, button, dialog, field } from "./controls.js";
import { h } from "./dom.js";

export const modeOf = (standing) => (standing.planning ? "plan" : standing.mode);

/** `onChange` gets the changes of settings in order, and the chosen `{model, mode}`. */
export async function settingsDialog({ model, mode, modes, models }, onChange) {
  const known = Object.keys(await api(models)).map((value) => h("option", { value }));
  const typed = field("Model", () => apply.click(), { list: "models", placeholder: model });
  const choice = ({ name, description }) =>
    h(
      "label.choice",
      null,
      h("input", { type: "radio", name: "mode", value: name, checked: name === mode }),
      h("b", null, name),
      h("span.note", null, description),
    );

  async function submit() {
    const now = {
      model: typed.value.trim() || model,
      mode: box.querySelector(":checked")?.value ?? mode,
    };
    const forModel = now.model === model ? [] : [{ "model.name": now.model }];
    const forMode = now.mode === mode ? [] : modes.find(({ name }) => name === now.mode).changes;
    await onChange([...forModel, ...forMode], now);
    box.close();
  }

  const apply = button("Apply", submit, { style: "primary" });
  const box = dialog(
    "Model and mode",
    h("h3", null, "Model"),
    actions(typed, h("datalist", { id: "models" }, known)),
    h("fieldset", null, h("legend", null, h("h3", null, "Mode")), modes.map(choice)),
    actions(apply),
  );
  typed.focus();
}

export function nameDialog(session) {
  const typed = field("Name", () => save.click(), { value: session.standing.name, maxlength: 100 });
  const save = button("Save", () => session.rename(typed.value).then(() => box.close()), {
    style: "primary",
  });
  const box = dialog("Name this session", actions(typed, save));
  typed.focus();
  typed.select();
}
