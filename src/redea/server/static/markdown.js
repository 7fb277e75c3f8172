// Renders Markdown. markdown-it only parses it. The elements are built here, from a list that has
// none that could load anything, such as an image.

import { h } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const parser = new MarkdownIt({ html: false, breaks: true, maxNesting: 20 });
const TAGS = new Set(
  "p ul ol li blockquote strong em s table thead tbody tr th td h1 h2 h3 h4 h5 h6".split(" "),
);
const LONGEST = 200_000;

function link(address, ...children) {
  if (!/^https?:\/\//i.test(address)) return h("span", null, children);
  return h(
    "a",
    { href: address, title: address, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

function opened(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  if (token.hidden || !TAGS.has(token.tag)) return h("span");
  return h(token.tag.replace(/^h[12]$/, "h3"), {
    start: token.tag === "ol" && token.attrGet("start"),
  });
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return appendTokens(h("span"), token.children);
    case "code_inline":
      return h("code", null, token.content);
    case "fence":
    case "code_block":
      return h("pre", null, token.content.replace(/\n$/, ""));
    case "image":
      return link(token.attrGet("src"), `[image: ${token.content || token.attrGet("src")}]`);
    case "softbreak":
    case "hardbreak":
      return h("br");
    case "hr":
      return h("hr");
    default:
      return h("span", null, token.content);
  }
}

function appendTokens(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else open.at(-1).append(leaf(token));
  }
  return root;
}

export const markdown = (text) =>
  text.length > LONGEST
    ? h("pre", null, text)
    : appendTokens(h("div.prose"), parser.parse(text, {}));
