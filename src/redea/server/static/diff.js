// Draws the lines of a diff, as the server has classed, numbered and highlighted them.

import { h } from "./dom.js";

const MARKS = { added: "+", removed: "−", same: " ", meta: " " };

/** `gutter` is what stands before the line. */
export function diffLine({ kind, spans }, gutter) {
  const code = spans.map(([style, given], place) => {
    // A browser draws nothing for a carriage return, but it ends a comment in many languages.
    const inner = place === spans.length - 1 ? given.replace(/\r$/, "") : given;
    const text = inner.replaceAll("\r", "\\u{d}");
    return style ? h(`span.${style}`, null, text) : text;
  });
  return h(
    `div.line.${kind}`,
    null,
    gutter,
    h("span.mark", null, MARKS[kind]),
    h("span.code", null, code),
  );
}

export const diff = (lines) =>
  h(
    "div.diff",
    null,
    lines.map((line) => diffLine(line)),
  );

/** The diff of a call's arguments, in which every line begins with its mark and none is a header. */
export function diffOfCall(text) {
  const kinds = { "+": "added", "-": "removed", " ": "same" };
  const line = (row) => ({
    kind: kinds[row[0]] ?? "meta",
    spans: [["", kinds[row[0]] ? row.slice(1) : "⋯"]],
  });
  return diff(text.split("\n").map(line));
}

export const counts = ({ added, removed }) =>
  h(
    "span.counts",
    null,
    h("span.plus", null, `+${added.toLocaleString("en")}`),
    " ",
    h("span.minus", null, `−${removed.toLocaleString("en")}`),
  );
