// Starts the page, and shows what its address names.

import { pause } from "./api.js";
import { Batch } from "./batch.js";
import { note } from "./controls.js";
import { fill, h } from "./dom.js";
import { Session } from "./session.js";
import { Sidebar } from "./sidebar.js";
import { signIn, signInForm } from "./signin.js";
import { welcome } from "./welcome.js";

const app = document.getElementById("app");
const stage = h("div.stage");
let me;
let sidebar;
let shown;

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function closeShown() {
  shown?.close();
  shown = null;
  for (const box of document.querySelectorAll("dialog")) box.close();
  document.title = "redea";
}

function show() {
  const { session = me.token.session, batch, view } = place();
  if (!session || session !== shown?.id) {
    closeShown();
    shown = session
      ? new Session(session, me, () => sidebar?.refresh())
      : batch && new Batch(batch);
    fill(stage, shown ? shown.element : welcome(me));
    if (!shown && matchMedia("(pointer: fine)").matches) stage.querySelector("textarea")?.focus();
  }
  if (session) shown.showView(view);
  app.dataset.view = shown ? "session" : "home";
  if (!sidebar) return;
  sidebar.place = { session, batch };
  sidebar.refresh();
}

function replaceAll(content) {
  closeShown();
  sidebar?.close();
  [me, sidebar] = [null, null];
  app.dataset.view = "only";
  fill(app, content);
}

async function start(token) {
  let found;
  while (!found) {
    found = await signIn(token).catch(() => {
      replaceAll(h("main.welcome", null, note("Reconnecting…")));
      return pause(2000);
    });
  }
  replaceAll(found.me ? stage : signInForm(found.problem, start));
  if (!found.me) return;
  me = found.me;
  sidebar = me.token.session ? null : new Sidebar(me);
  if (sidebar) app.prepend(sidebar.element);
  show();
}

function navigate() {
  const { token, ...rest } = place();
  if (token === undefined) return me ? show() : start();
  history.replaceState(null, "", `${location.pathname}#${new URLSearchParams(rest)}`);
  start(token);
}

addEventListener("hashchange", navigate);
addEventListener("signedout", ({ detail }) => replaceAll(signInForm(detail, start)));
addEventListener("keydown", (event) => {
  if (
    event.key !== "/" ||
    event.ctrlKey ||
    event.metaKey ||
    event.target.closest("input, textarea, dialog")
  )
    return;
  event.preventDefault();
  document.querySelector(".composer textarea")?.focus();
});
navigate();
