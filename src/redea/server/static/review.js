// The Changes view: every file that the session changed, and what a reviewer can do about them.

import { api } from "./api.js";
import { Comments } from "./comments.js";
import { actions, button, download, note, preformatted, toast } from "./controls.js";
import { counts } from "./diff.js";
import { fill, folded, h, redraw } from "./dom.js";
import { fileView, sizeOf } from "./file.js";
import { count, fileName, linkTo } from "./format.js";
import { mergeDialog } from "./merging.js";
import { takeBack } from "./rewind.js";

export class Review {
  views = new Map(); // by path, each file's element and the data that it was drawn from
  summary = h("div.summary-part");
  merge = h("div.rewinds");
  notice = h("div.notice", { role: "status" });
  warnings = h("div.warnings");
  index = h("ul.index", { "aria-label": "Changed files" });
  files = h("div.files");
  footer = h("div.review-footer.drives");

  constructor(session) {
    this.session = session;
    this.comments = new Comments(session.id, () => this.drawFooter());
    this.patch = button("Download patch", () => this.download(), { hidden: true });
    const top = h("div.review-title", null, this.summary, actions(this.patch, this.merge));
    const body = h(
      "div.review-body",
      null,
      top,
      this.notice,
      this.warnings,
      this.index,
      this.files,
    );
    this.element = h("section.review", { "aria-label": "Changes" }, body, this.footer);
    fill(this.summary, note("Loading…"));
    this.drawFooter();
  }

  /** Has the next `draw` ask again, since a person may have changed a copy by hand. */
  expire() {
    this.version = null;
  }

  async draw({ standing }) {
    const { session } = this;
    this.element.classList.toggle("busy", standing.busy);
    this.drawMerge();
    if (this.isLoading || this.version === standing.file_changes) return;
    [this.isLoading, this.version] = [true, standing.file_changes];
    try {
      this.show(await api(`${session.path}/changes`));
    } catch (error) {
      fill(this.summary, note(error.message, "bad"));
      if (error.transient) this.expire();
    }
    this.isLoading = false;
  }

  drawMerge() {
    const { id, standing, overview } = this.session;
    const isHeld = Boolean(overview?.owner);
    const isOffered = standing.isolated && !standing.busy;
    this.merge.className = isHeld ? "drives" : "rewinds";
    redraw(this.merge, [isOffered, isHeld, this.isMerged], () => {
      if (!isOffered) return null;
      if (this.isMerged) return note("All of this is merged.", "good");
      if (isHeld) return note("A terminal has it open. Use /merge there, or leave it first.");
      return button("Merge", () => mergeDialog(id), { style: "primary" });
    });
  }

  show({ files, warnings, is_merged }) {
    this.isMerged = is_merged;
    this.drawMerge();
    const sum = (key) => files.reduce((total, file) => total + file[key], 0);
    const total = counts({ added: sum("added"), removed: sum("removed") });
    const title = files.length
      ? [count(files.length, "file"), " changed ", total]
      : "This session has changed no file.";
    fill(this.summary, h("h2", null, title));
    fill(
      this.warnings,
      warnings.map((text) => note(text, "warning")),
    );
    this.patch.hidden = !files.length;
    this.views = new Map(files.map((file) => [file.path, this.viewOf(file)]));
    redraw(
      this.index,
      files.map(({ lines: _, ...rest }) => rest),
      () => files.map((file) => this.indexRow(file)),
    );
    // A file that has not changed stays in place, with its focus and any open comment.
    const wanted = new Set([...this.views.values()].map(({ element }) => element));
    for (const old of [...this.files.children]) if (!wanted.has(old)) old.remove();
    for (const [place, element] of [...wanted].entries()) {
      if (this.files.children[place] !== element)
        this.files.insertBefore(element, this.files.children[place] ?? null);
    }
  }

  viewOf(file) {
    const key = JSON.stringify(file);
    const known = this.views.get(file.path);
    if (known?.key === key) return known;
    const { session } = this;
    const attributes = { style: "quiet.rewinds.take-back", "aria-label": `Take back ${file.path}` };
    const control = button("Take back", () => this.takeBack(file), attributes);
    const comments = session.overview.restriction ? null : this.comments;
    return { key, element: fileView(session.path, file, { comments, control }) };
  }

  indexRow(file) {
    const label = [h("span.path", null, fileName(file.path)), sizeOf(file)];
    return h(
      "li",
      null,
      button(label, () => this.views.get(file.path).element.reveal(), { style: "quiet" }),
    );
  }

  async takeBack(file) {
    const paths = [file.path, file.renamed_from].filter(Boolean);
    const { undo_to, git_stays } = await takeBack(this.session, paths);
    const undo = button("Undo", () =>
      takeBack(this.session, paths, undo_to).then(() => fill(this.notice)),
    );
    const done = `${fileName(file.path)} is as it was before this session.`;
    const inCommits =
      " The session's commits stay as they are, so a merge or a push of them can still bring the" +
      " change. Ask the agent to take it out of them too.";
    fill(this.notice, note(git_stays.length ? done + inCommits : done), undo);
    undo.focus();
  }

  async download() {
    const { id, path } = this.session;
    download(`${id}.patch`, await api(`${path}/patch`));
  }

  drawFooter() {
    const { session, comments } = this;
    async function send() {
      await session.say({ id: comments.id, text: comments.message });
      comments.clear();
      location.hash = linkTo({ session: session.id });
      if (session.standing.busy) toast("The comments enter at the run's next step.");
    }
    redraw(this.footer, comments.texts.size, (size) => {
      if (!size) return note("Press a line's number to comment on it.");
      const draft = folded("draft", count(size, "comment"), () => preformatted(comments.message));
      const discard = button("Discard", () => comments.clear(), { style: "quiet" });
      return [draft, discard, button("Send comments", send, { style: "primary" })];
    });
    this.footer.querySelector("details")?.refresh();
  }
}
