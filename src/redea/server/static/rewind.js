// Going back: rewinds, forks, and taking back one file.

import { api } from "./api.js";
import { actions, button, dialog, listing, note, toast } from "./controls.js";
import { fill, h } from "./dom.js";
import { linkTo, withReasons } from "./format.js";

const WAYS = {
  both: "Conversation and files",
  git: "Conversation, files and git",
  conversation: "Conversation only",
  files: "Files only",
};

export async function fork(session, seq) {
  const made = await api(`${session.path}/fork`, { seq, isolate: true });
  location.hash = linkTo({ session: made.id });
  if (made.warnings.length) toast(made.warnings.join(" "));
}

/** Puts files back as they were after event `seq`, or changes nothing and throws the reason. */
export async function takeBack(session, only, seq = 1) {
  const ask = (preview) => api(`${session.path}/rewind`, { seq, only, preview });
  const { changes, conflicts, left, irreversible } = await ask(true);
  const reasons = [...withReasons({ ...left, ...conflicts }), ...irreversible];
  if (reasons.length || !changes.length) {
    throw new Error(
      `Nothing was changed. ${reasons.join("; ") || "No change of the session's own is left in it"}.`,
    );
  }
  const done = await ask(false);
  session.refresh();
  return done;
}

function previewed(
  { changes, merged, inferred, irreversible, cancelled, git, git_stays },
  conflicts,
) {
  const line = ({ path, after }) =>
    `${after ? "restore" : "remove"} ${path}${inferred.includes(path) ? " (it changed while a command ran)" : ""}`;
  const lost = irreversible.filter((text) => !git_stays.some((stays) => text.endsWith(stays)));
  return [
    listing("Files", changes.map(line)) || note("No file changes."),
    listing("These stay as they are", withReasons(conflicts)),
    listing("Merged files, in the real folder", merged.map(line)),
    listing("These changes to git would be undone", git),
    listing("These changes to git's own data stay", git_stays),
    listing("These cannot be undone", lost),
    listing("These requests are cancelled", cancelled),
  ];
}

/** `message` is the one that is taken back, which returns to the message box for another try. */
export function rewindDialog(session, seq, { message, title = "Rewind", way = "both" } = {}) {
  const options = Object.entries(WAYS).map(([value, label]) =>
    h("option", { value, selected: value === way }, label),
  );
  const what = h("select", { "aria-label": "What goes back", onchange: preview }, options);
  const [found, left] = [h("div.preview", { "aria-live": "polite" }), h("div")];
  const include = new Set();
  let previewedRequest;
  let asked = 0;

  function choice([name, why]) {
    function onchange({ target }) {
      if (target.checked) include.add(name);
      else include.delete(name);
      preview();
    }
    return h("label", null, h("input", { type: "checkbox", onchange }), ` ${name}: ${why}`);
  }

  async function preview() {
    const ticket = ++asked;
    const parts = {
      conversation: what.value !== "files",
      files: what.value !== "conversation",
      git: what.value === "git",
    };
    const body = { seq, ...parts, include: [...include] };
    go.disabled = true;
    try {
      const first = await api(`${session.path}/rewind`, body);
      // Files in conflict are kept, so it is the preview of that rewind that must be shown.
      body.keep = Object.keys(first.conflicts);
      const result = body.keep.length ? await api(`${session.path}/rewind`, body) : first;
      if (ticket !== asked) return; // a later request has overtaken this one
      previewedRequest = body;
      fill(found, previewed(result, first.conflicts));
      if (!include.size)
        fill(
          left,
          listing("These stay, unless you pick them", Object.entries(result.left).map(choice)),
        );
      go.disabled = false;
    } catch (error) {
      fill(found, note(error.message, "warning"));
    }
  }

  async function rewind() {
    await api(`${session.path}/rewind`, { ...previewedRequest, preview: false });
    box.close();
    const { composer } = session.dock;
    if (message && previewedRequest.conversation && !composer.input.value) composer.put(message);
  }

  const go = button("Rewind", rewind, { style: "primary" });
  const instead = !session.me.token.session && button("Fork from here", () => fork(session, seq));
  const about = message && h("p.note.quote", null, `To before: ${message}`);
  const box = dialog(title, about, what, found, left, actions(go, instead));
  preview();
}
