// Merging a session's own copy of the files, and picking one of its attempts.

import { api } from "./api.js";
import { listing } from "./dialogs.js";
import { badge, button, count, dialog, diff, dollars, fill, h, toast } from "./dom.js";

const pathOf = (id) => `/sessions/${encodeURIComponent(id)}`;
const byPath = (reasons) => Object.entries(reasons).map(([path, why]) => `${path}: ${why}`);

function reported({ changes, conflicts, left, returned, commits, lost, notes }) {
  const files = changes.filter(({ before, after }) => [before, after].some((side) => side && side[0] !== "folder"));
  return [
    listing("Files", files.map(({ path, before, after }) => `${after ? (before ? "change" : "add") : "remove"} ${path}`)) || h("p.note", null, "No file changes."),
    listing("Git", commits),
    listing("Conflicts", byPath(conflicts)),
    listing("These conflicts go back to the agent", returned),
    listing("These stay in the copy", byPath(left)),
    listing("These cannot be merged", lost),
    notes.map((text) => h("p.note", null, text)),
  ];
}

/** `isAttempt` merges it into its parent's files, where it has no branch and no agent of its own. */
export async function mergeDialog(id, isAttempt = false) {
  const ask = (wish) => api(`${pathOf(id)}/merge`, wish);
  const found = await ask({ preview: true });
  const shown = h("div.preview", null, reported(found));
  const name = h("input", { "aria-label": "Branch name", placeholder: "branch name" });

  async function merge(wish) {
    const done = await ask({ ...wish, preview: false });
    fill(shown, h("p", null, done.branch ? `The branch ${done.branch} has the work.` : `Merged into ${done.into}.`), reported(done));
    fill(actions);
  }

  const [conflicts, left] = [Object.keys(found.conflicts), Object.keys(found.left)];
  const actions = h(
    "div.actions",
    null,
    button("Merge", () => merge({}), { style: "primary" }),
    conflicts.length > 0 && !isAttempt && button("Merge, and have the agent resolve", () => merge({ resolve: true })),
    left.length > 0 && button("Merge those that stay too", () => merge({ include: left })),
    !isAttempt && [name, button("Make a branch", () => (name.value ? merge({ branch: name.value }) : toast("Give the branch a name.")))],
  );
  dialog(isAttempt ? "Use this attempt" : "Merge into the real folder", shown, actions);
}

/** Only a driver may read a diff, and pick only while the session is idle. */
export async function attemptsDialog(attempts, { mayRead, mayPick }) {
  async function column({ id, model, result, change, steps, cost, text, merged }) {
    const { patch } = mayRead && steps ? await api(`${pathOf(id)}/diff`) : {};
    const pick = () => (box.close(), mergeDialog(id, true));
    return h(
      "section.attempt",
      { "aria-label": id },
      h("h3", null, h("a", { href: `#${new URLSearchParams({ session: id })}`, onclick: () => box.close() }, id.split(".").at(-1))),
      h("div.actions", null, badge(result), merged && badge("merged")),
      h("p.note", null, [model, change, count(steps, "step"), dollars(cost)].filter(Boolean).join(" · ")),
      text && h("p", null, text),
      mayPick && !merged && button("Use this one", pick),
      patch && diff(patch),
    );
  }

  const box = dialog("Attempts", h("div.attempts", null, await Promise.all(attempts.map(column))));
  box.classList.add("wide");
}
