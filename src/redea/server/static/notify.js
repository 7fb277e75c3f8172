// Tells the user when a session that they are not looking at needs them, or has stopped.

import { button, toast } from "./controls.js";
import { fill } from "./dom.js";
import { linkTo } from "./format.js";

const KEY = "redea-notify";
const NEWS = {
  waiting: "Needs your answer",
  done: "Done",
  failed: "Failed",
  crashed: "Crashed",
  limit: "Reached its limit",
};
// Browsers offer notifications only over TLS or on loopback.
const isOffered = isSecureContext && "Notification" in window;
const isOn = () =>
  isOffered && Notification.permission === "granted" && Boolean(localStorage.getItem(KEY));

export function notifyButton() {
  const label = () => (isOn() ? "Stop notifying" : "Notify me");
  async function toggle() {
    if (isOn()) localStorage.removeItem(KEY);
    else if ((await Notification.requestPermission()) === "granted")
      localStorage.setItem(KEY, "on");
    else
      toast("This browser blocks notifications from this site. Allow them in its site settings.");
    fill(element, label());
  }
  const element = button(label(), toggle, { style: "quiet" });
  return isOffered && element;
}

function notify({ id, name, prompt, status, updated }) {
  try {
    // All tabs give the same news the same tag, so it is shown once.
    const shown = new Notification(NEWS[status], { body: name || prompt, tag: `${id} ${updated}` });
    shown.addEventListener("click", () => {
      focus();
      location.hash = linkTo({ session: id });
    });
  } catch {
    toast(`${NEWS[status]}: ${name || prompt}`); // phones notify only from a service worker
  }
}

/** Compares two lists of sessions. `watched` is the one that the user is looking at. */
export function notifyOfChanges(before, now, watched) {
  if (!isOn()) return;
  const latest = Math.max(0, ...before.map((row) => row.updated));
  for (const row of now) {
    const old = before.find(({ id }) => id === row.id);
    const isNews = old ? old.status !== row.status : row.updated > latest;
    if (isNews && NEWS[row.status] && row.id !== watched) notify(row);
  }
}
