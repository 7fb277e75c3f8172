// Rewinding, sharing, and the session's changes.

import { api } from "./api.js";
import { button, dialog, diff, fill, h, toast } from "./dom.js";

export function listing(title, lines) {
  const shown = lines.length > 200 ? [...lines.slice(0, 200), `and ${lines.length - 200} more`] : lines;
  return lines.length > 0 && [h("h3", null, title), h("ul", null, shown.map((line) => h("li", null, line)))];
}

function previewed({ changes, merged, inferred, irreversible, conflicts, git, git_stays }) {
  const line = ({ path, after }) =>
    `${after ? "restore" : "remove"} ${path}${inferred.includes(path) ? " (it changed while a command ran)" : ""}`;
  return [
    listing("Files", changes.map(line)) || h("p.note", null, "No file changes."),
    listing("Merged files, in the real folder", merged.map(line)),
    listing("These changes to git would be undone", git),
    listing("These changes to git's own data stay", git_stays),
    listing("These cannot be undone", irreversible.filter((text) => !git_stays.some((line) => text.endsWith(line)))),
    listing("Conflicts", Object.entries(conflicts).map(([path, why]) => `${path}: ${why}`)),
  ];
}

export function rewindDialog(path, seq, mayFork) {
  const choices = { both: "Conversation and files", git: "Conversation, files and git", conversation: "Conversation only", files: "Files only" };
  const options = Object.entries(choices).map(([value, label]) => h("option", { value }, label));
  const what = h("select", { "aria-label": "What goes back", onchange: preview }, options);
  const found = h("div.preview");
  const wish = () => ({ seq, conversation: what.value !== "files", files: what.value !== "conversation", git: what.value === "git", include: [...include] });
  const include = new Set();
  const left = h("div");
  let keep = [];

  function choice([name, why]) {
    const onchange = ({ target }) => {
      if (target.checked) include.add(name);
      else include.delete(name);
      preview();
    };
    return h("li", null, h("label", null, h("input", { type: "checkbox", onchange }), ` ${name}: ${why}`));
  }

  async function preview() {
    const asked = what.value;
    go.disabled = true;
    try {
      const result = await api(`${path}/rewind`, { ...wish(), preview: true });
      if (asked !== what.value) return;
      keep = Object.keys(result.conflicts);
      fill(found, previewed(result));
      const staying = Object.entries(result.left).slice(0, 200);
      if (!include.size) fill(left, staying.length > 0 && [h("h3", null, "These stay, unless you pick them"), h("ul", null, staying.map(choice))]);
      fill(go, keep.length ? "Rewind, keeping those files" : "Rewind");
      go.disabled = false;
    } catch (error) {
      fill(found, h("p.note", { "data-status": "warning" }, error.message));
    }
  }

  async function rewind() {
    await api(`${path}/rewind`, { ...wish(), keep, preview: false });
    box.close();
  }

  async function fork() {
    const made = await api(`${path}/fork`, { seq, isolate: true });
    box.close();
    location.hash = new URLSearchParams({ session: made.id });
    if (made.warnings.length) toast(made.warnings.join(" "));
  }

  const go = button("Rewind", rewind, { style: "primary" });
  const actions = h("div.actions", null, go, mayFork && button("Fork from here", fork));
  const box = dialog(`Go back to event ${seq}`, what, found, left, actions);
  preview();
}

export async function shareDialog(path, session) {
  const spans = { "1 day": 86400, "1 hour": 3600, "7 days": 604800 };
  const span = h("select", { "aria-label": "Expires after" }, Object.keys(spans).map((label) => h("option", null, label)));
  const [made, links] = [h("div.actions"), h("ul.shares")];

  async function create() {
    const { secret } = await api(`${path}/shares`, { seconds: spans[span.value] });
    const value = `${location.origin}${location.pathname}#${new URLSearchParams({ token: secret, session })}`;
    const link = h("input", { readonly: true, "aria-label": "Spectator link", value, onfocus: () => link.select() });
    // Browsers offer the clipboard only over TLS or on loopback.
    const copy = () => navigator.clipboard.writeText(value).then(() => toast("Copied."));
    fill(made, link, navigator.clipboard && button("Copy", copy));
    link.focus();
    await list();
  }

  async function list() {
    const row = ({ id, name, expires }) =>
      h(
        "li",
        null,
        h("span", null, `${name}, until ${new Date(expires * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`),
        button("Revoke", () => api(`${path}/shares/${id}`, undefined, "DELETE").then(list), { style: "quiet" }),
      );
    fill(links, (await api(`${path}/shares`)).map(row));
  }

  const about = "Anyone with the link can watch this session, tool output included, and can change nothing.";
  dialog("Share", h("p", null, about), h("div.actions", null, span, button("Make a link", create, { style: "primary" })), made, links);
  await list();
}

export async function changesDialog(path) {
  const { patch, warnings } = await api(`${path}/diff`);
  const notes = warnings.map((text) => h("p.note", { "data-status": "warning" }, text));
  dialog("Changes", notes, patch ? diff(patch) : h("p.note", null, "This session has changed no file.")).classList.add("wide");
}
