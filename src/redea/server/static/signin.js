// Signing in. A token arrives after a link's `#`, which browsers send to nobody.

import { api, EXPIRED } from "./api.js";
import { toast } from "./controls.js";
import { h } from "./dom.js";
import { browserToken, forgetToken, keepToken, tabToken } from "./token.js";

export const brand = () =>
  h("div.brand", null, h("img", { src: "static/icon.svg", role: "presentation" }), "redea");

/** What the server says of a token, or null if it does not hold. */
async function identify(token) {
  if (!token || !/^[!-~]+$/.test(token)) return null;
  try {
    return { ...(await api("/me", undefined, { token })), secret: token };
  } catch (error) {
    if (error.transient) throw error;
    forgetToken(token);
    return null;
  }
}

/** Returns `{me}`, or `{problem}`. A link with fewer rights never replaces a driver's sign-in. */
export async function signIn(linked) {
  const secrets = [linked ?? tabToken(), browserToken()];
  const [given, own] = await Promise.all(secrets.map(identify));
  const me = [given, own].find((one) => one?.new_session) ?? given ?? own;
  if (!me) return { problem: secrets.some(Boolean) ? EXPIRED : "" };
  keepToken(me.secret, { forBrowser: !me.token.session });
  if (linked && me !== given) {
    const why = given
      ? "To see what this link shows, open it in a private window."
      : "That link has expired.";
    toast(`You stay signed in as ${me.token.name}. ${why}`);
  }
  return { me };
}

export function signInForm(problem, onToken) {
  const label = "Link or token";
  const input = h("input", {
    type: "password",
    "aria-label": label,
    placeholder: label,
    required: true,
  });
  function onsubmit(event) {
    event.preventDefault();
    onToken(input.value.trim().replace(/.*token=([^&]*).*/, "$1"));
  }
  return h(
    "main.welcome.narrow",
    null,
    brand(),
    h("h1", null, "Sign in"),
    problem && h("p", { role: "alert" }, problem),
    h("form.actions", { onsubmit }, input, h("button.primary", null, "Sign in")),
    h(
      "p.note",
      null,
      "If you run this server, open the link that ",
      h("code", null, "redea serve"),
      " printed.",
    ),
  );
}
