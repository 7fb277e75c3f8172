// Making and revoking spectators' links.

import { api } from "./api.js";
import { actions, button, dialog, toast } from "./controls.js";
import { fill, h } from "./dom.js";
import { linkTo } from "./format.js";

const SPANS = { "1 day": 86400, "1 hour": 3600, "7 days": 604800 };
const ABOUT =
  "Anyone with the link can watch this session's present branch, tool output included, and can change nothing.";

export async function shareDialog({ id, path }) {
  const options = Object.keys(SPANS).map((label) => h("option", null, label));
  const span = h("select", { "aria-label": "Expires after" }, options);
  const [made, links] = [actions(), h("ul.shares")];

  async function create() {
    const { secret } = await api(`${path}/shares`, { seconds: SPANS[span.value] });
    const value = `${location.origin}${location.pathname}${linkTo({ token: secret, session: id })}`;
    const link = h("input", {
      readonly: true,
      "aria-label": "Spectator link",
      value,
      onfocus: () => link.select(),
    });
    // Browsers offer the clipboard only over TLS or on loopback.
    const copy = () => navigator.clipboard.writeText(value).then(() => toast("Copied."));
    fill(made, link, navigator.clipboard && button("Copy", copy));
    link.focus();
    await list();
  }

  function row(share) {
    const until = new Date(share.expires * 1000).toLocaleString([], {
      dateStyle: "medium",
      timeStyle: "short",
    });
    const revoke = () =>
      api(`${path}/shares/${share.id}`, undefined, { method: "DELETE" }).then(list);
    return h(
      "li",
      null,
      h("span", null, `${share.name}, until ${until}`),
      button("Revoke", revoke, { style: "quiet" }),
    );
  }

  async function list() {
    fill(links, (await api(`${path}/shares`)).map(row));
  }

  dialog(
    "Share",
    h("p", null, ABOUT),
    actions(span, button("Make a link", create, { style: "primary" })),
    made,
    links,
  );
  await list();
}
