// Signing in, the list of sessions, and which of them is shown.

import { api, hasToken, pause, rememberToken, signOut, useToken } from "./api.js";
import { Batch, tally } from "./batch.js";
import { composer } from "./composer.js";
import { badge, button, fill, h, redraw } from "./dom.js";
import { Session } from "./session.js";

const [PAGE, BATCHES] = [50, 5];
const app = document.getElementById("app");
const [list, stage] = [h("div.sessions"), h("div.stage")];
let me, shown;
let limit = PAGE;

const place = () => new URLSearchParams(location.hash.slice(1));
const linkTo = (session) => `#${new URLSearchParams({ session })}`;
const brand = () => h("div.brand", null, h("img", { src: "static/icon.svg", alt: "" }), "redea");

function ago(time) {
  const minutes = (Date.now() / 1000 - time) / 60;
  if (minutes < 1) return "now";
  if (minutes < 60) return `${Math.floor(minutes)} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}

async function refreshList() {
  if (!me || me.token.session) return;
  const found = await api(`/sessions?limit=${limit}`).catch(() => null);
  if (!found) return;
  const batches = me.token.role === "driver" ? await api("/batches").catch(() => []) : [];
  const batchLink = ({ name, statuses }) =>
    h("a", { href: `#${new URLSearchParams({ batch: name })}`, "aria-current": name === shown?.batch && "page" }, h("span.prompt", null, `Batch ${name}`), h("span.when", null, tally(statuses)));
  const rows = found.sessions.map((row) => ({ ...row, updated: ago(row.updated), current: row.id === shown?.id }));
  const link = ({ id, prompt, status, updated, current }) =>
    h("a", { href: linkTo(id), "aria-current": current && "page" }, h("span.prompt", null, prompt || id), badge(status), h("span.when", null, updated));
  const more = () => ((limit = Math.min(limit + PAGE, 1000)), refreshList());
  redraw(list, [rows, batches, shown?.batch], () => [
    batches.slice(0, BATCHES).map(batchLink),
    rows.map(link),
    !rows.length && h("p.note", null, "No sessions yet."),
    found.next && limit < 1000 && button("Show more", more, { style: "quiet" }),
  ]);
}

function welcome() {
  const fresh = me.new_session;
  if (!fresh) return h("main.welcome", null, h("p.note", null, "Choose a session to watch."));
  const box = composer("new", "Describe the task", async ({ id, text }) => {
    await api("/sessions", { id, prompt: text });
    location.hash = linkTo(id);
  });
  fill(box.go, "Start");
  const facts = `In ${fresh.workspace.split("/").at(-1)} · ${fresh.model} · ${fresh.mode} mode`;
  return h("main.welcome", null, h("h1", null, "What should be done?"), box.element, h("p.note", null, facts));
}

function clear() {
  shown?.close();
  shown = null;
  document.querySelector("dialog")?.close();
  document.title = "redea";
}

function show() {
  const id = place().get("session") ?? me.token.session;
  clear();
  const batch = place().get("batch");
  shown = id ? new Session(id, me.token, refreshList) : batch && new Batch(batch);
  app.dataset.view = me.token.session ? "only" : shown ? "session" : "home";
  fill(stage, shown ? shown.element : welcome());
  refreshList();
}

function askForToken(problem) {
  me = null;
  clear();
  const input = h("input", { type: "password", "aria-label": "Token", placeholder: "Token", required: true, pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(input.value.trim().replace(/.*token=([^&]*).*/, "$1"));
    signIn();
  };
  app.dataset.view = "only";
  const advice = ["Open the link that ", h("code", null, "redea serve"), " printed, or paste a token from ", h("code", null, "redea token"), "."];
  const form = h("form.actions", { onsubmit }, input, h("button.primary", null, "Sign in"));
  fill(app, h("main.welcome.narrow", null, brand(), h("p", null, advice), form, h("p.note", { role: "alert" }, problem)));
}

async function signIn() {
  if (!hasToken()) return askForToken();
  try {
    me = await api("/me");
  } catch (error) {
    if (!error.passing) return askForToken(error.message);
    fill(app, h("main.welcome", null, h("p.note", null, "Reconnecting…")));
    return pause(2000).then(signIn);
  }
  if (me.token.role === "driver" && !me.token.session) rememberToken();
  const head = h("header", null, brand(), me.new_session && h("a.button.new", { href: "#" }, "New session"));
  const foot = h("footer", null, h("span", null, `${me.token.name} · ${me.token.role}`), button("Sign out", signOut, { style: "quiet" }));
  fill(app, !me.token.session && h("nav", { "aria-label": "Sessions" }, head, list, foot), stage);
  show();
}

function navigate() {
  const wanted = place();
  if (!wanted.has("token")) return me ? show() : signIn();
  useToken(wanted.get("token"));
  wanted.delete("token");
  history.replaceState(null, "", `${location.pathname}#${wanted}`);
  signIn();
}

addEventListener("hashchange", navigate);
addEventListener("signedout", () => askForToken("You are signed out."));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  document.querySelector("textarea")?.focus();
});
setInterval(() => document.hidden || refreshList(), 2000);
navigate();
