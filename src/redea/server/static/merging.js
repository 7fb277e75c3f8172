// Merging a copy of the files, and picking one of a session's attempts.

import { api, sessionPath } from "./api.js";
import {
  actions,
  badge,
  button,
  dialog,
  field,
  listing,
  note,
  toast,
  wideDialog,
} from "./controls.js";
import { fill, h } from "./dom.js";
import { fileView } from "./file.js";
import { count, dollars, joined, linkTo, withReasons } from "./format.js";

function reported({ changes, conflicts, left, returned, commits, lost, notes }) {
  const files = changes.filter(({ before, after }) =>
    [before, after].some((side) => side && side[0] !== "folder"),
  );
  const line = ({ path, before, after }) =>
    `${after ? (before ? "change" : "add") : "remove"} ${path}`;
  return [
    listing("Files", files.map(line)) || note("No file changes."),
    listing("Git", commits),
    listing("Conflicts", withReasons(conflicts)),
    listing("These conflicts go back to the agent", returned),
    listing("These stay in the copy", withReasons(left)),
    listing("These cannot be merged", lost),
    notes.map((text) => note(text)),
  ];
}

/** Set `isChild` for an attempt or a subagent, whose work goes to its parent and cannot be a branch. */
export async function mergeDialog(
  id,
  { isChild = false, title = "Merge into the real folder" } = {},
) {
  const ask = (body) => api(`${sessionPath(id)}/merge`, body);
  const found = await ask({ preview: true });
  const shown = h("div.preview", { "aria-live": "polite" }, reported(found));

  async function merge(body) {
    const done = await ask({ ...body, preview: false });
    fill(
      shown,
      h(
        "p",
        null,
        done.branch ? `The branch ${done.branch} has the work.` : `Merged into ${done.into}.`,
      ),
      reported(done),
    );
    ways.remove();
    box.querySelector("button").focus();
  }

  const [conflicts, left] = [Object.keys(found.conflicts), Object.keys(found.left)];
  const name = field("Branch name", () => branch.click());
  const branch = button("Make a branch", () =>
    name.value ? merge({ branch: name.value }) : toast("Give the branch a name."),
  );
  const ways = actions(
    button("Merge", () => merge({}), { style: "primary" }),
    conflicts.length > 0 &&
      !isChild &&
      button("Merge, and have the agent resolve", () => merge({ resolve: true })),
    left.length > 0 && button("Merge those that stay too", () => merge({ include: left })),
    !isChild && [name, branch],
  );
  const box = dialog(title, shown, ways);
}

export async function attemptsDialog({ me, isDriver, overview, standing }) {
  const mayRead = isDriver && !me.token.session;
  const mayPick = mayRead && !(overview.restriction || standing.busy);

  async function column({ id, model, result, change, steps, cost, text, merged }) {
    const { files = [] } = mayRead && steps ? await api(`${sessionPath(id)}/changes`) : {};
    function pick() {
      box.close();
      return mergeDialog(id, { isChild: true, title: "Use this attempt" });
    }
    return h(
      "section.attempt",
      { "aria-label": id },
      h("h3", null, h("a", { href: linkTo({ session: id }) }, id.split(".").at(-1))),
      actions(badge(result), merged && badge("merged")),
      note(joined(model, change, count(steps, "step"), cost > 0 && dollars(cost))),
      text && h("p", null, text),
      mayPick && !merged && button("Use this one", pick),
      files.map((file) => fileView(sessionPath(id), file)),
    );
  }

  const box = wideDialog(
    "Attempts",
    h("div.attempts", null, await Promise.all(standing.attempts.map(column))),
  );
}
