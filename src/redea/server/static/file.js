// One changed file: a heading that folds it, and its diff or its pictures.

import { api } from "./api.js";
import { button, note, reporting } from "./controls.js";
import { counts, diff } from "./diff.js";
import { fill, h } from "./dom.js";
import { bytes, fileName } from "./format.js";
import { picture } from "./pictures.js";

const FORMS = { picture: "picture", binary: "binary", unrecorded: "not recorded" };

export const sizeOf = (file) =>
  file.form === "text" ? counts(file) : h("span.counts", null, FORMS[file.form]);

function pictures(path, file) {
  const side = (name, size) => {
    const address = `${path}/changes/picture?${new URLSearchParams({ path: file.path, side: name.toLowerCase() })}`;
    const caption = h("figcaption.note", null, `${name}, ${bytes(size)}`);
    return size > 0 && h("figure", null, picture(address, `${name}: ${file.path}`), caption);
  };
  return h("div.pictures", null, side("Before", file.sizes[0]), side("After", file.sizes[1]));
}

async function contentOf(path, file, comments) {
  if (file.form === "picture") return pictures(path, file);
  if (file.form === "binary")
    return note(`A binary file: ${bytes(file.sizes[0])} before, ${bytes(file.sizes[1])} after.`);
  if (file.form === "unrecorded")
    return note("It was too large to record, or was erased, so it is not in the patch.");
  const lines =
    file.lines ??
    (await api(`${path}/changes?${new URLSearchParams({ path: file.path })}`)).files[0]?.lines;
  if (!lines?.length)
    return note(
      file.renamed_from
        ? `Moved from ${fileName(file.renamed_from)}, unchanged.`
        : "No line has changed.",
    );
  return comments ? comments.diff(fileName(file.path), lines) : diff(lines);
}

/** `path` is the session's in the API. Without `comments`, lines cannot be commented on. */
export function fileView(path, file, { comments, control } = {}) {
  const body = h("div.body", { hidden: true });
  let loading;

  async function setOpen(isOpen) {
    toggle.ariaExpanded = isOpen;
    body.hidden = !isOpen;
    if (!isOpen || loading) return;
    fill(body, note("Loading…"));
    loading = contentOf(path, file, comments);
    try {
      fill(body, file.note && note(file.note), await loading);
    } catch (error) {
      loading = null;
      fill(body, note(error.message, "bad"));
    }
  }

  const tags = [...new Set([file.action === "changed" ? "" : file.action, file.folded])].filter(
    Boolean,
  );
  const label = [
    h("span.path", null, fileName(file.path)),
    tags.map((tag) => h("span.tag", null, tag)),
  ];
  const toggle = button(label, () => setOpen(body.hidden), {
    style: "fold",
    "aria-expanded": "false",
  });
  const heading = h("div.file-title", null, toggle, sizeOf(file), control);
  const element = h("div.file", { role: "group", "aria-label": file.path }, heading, body);
  if (file.lines || file.form !== "text") reporting(() => setOpen(true));

  function reveal() {
    element.scrollIntoView();
    toggle.focus();
    return setOpen(true);
  }
  return Object.assign(element, { reveal });
}
