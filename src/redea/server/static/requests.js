// What a session needs from a person: approvals, answers, and verdicts on unknown outcomes.

import { button, field, note } from "./controls.js";
import { diff } from "./diff.js";
import { h } from "./dom.js";
import { markdown } from "./markdown.js";

const DISABLED_FOR = 500; // milliseconds

const quoted = (text) => text.split("`").map((part, n) => (n % 2 ? h("code", null, part) : part));

/** A box that scrolls, with a button that is there for as long as anything is below the fold. */
function scroller(...children) {
  const content = h("div", null, children);
  const mark = () => {
    more.hidden = box.scrollHeight - box.scrollTop - box.clientHeight < 2;
  };
  const box = h(
    "div.scroller",
    { tabindex: 0, role: "group", "aria-label": "What is asked", onscroll: mark },
    content,
  );
  const more = button("More below ↓", () => box.scrollBy(0, box.clientHeight * 0.8), {
    style: "more",
    hidden: true,
  });
  const observer = new ResizeObserver(mark);
  for (const element of [box, content]) observer.observe(element);
  return h("div.scrolling", null, box, more);
}

function question({ request }, decide) {
  const choice = (answer) =>
    button(answer, () => decide("approve", { answer }), { style: "drives" });
  return [
    h("h2", null, "A question"),
    scroller(markdown(request.preview)),
    h(
      "fieldset.actions",
      null,
      request.choices.map(choice),
      button("Decline", () => decide("deny"), { style: "quiet.stops" }),
    ),
  ];
}

function subject({ name, summary, preview }, lines) {
  if (summary.endsWith(preview)) return h("pre", null, summary);
  const title = h("p.summary", { "data-repeats": name === "bash" }, summary);
  if (lines.some(({ kind }) => kind !== "meta")) return [title, diff(lines)];
  return [title, name === "director" ? markdown(preview) : h("pre", null, preview)];
}

function approval({ request, lines, refusal }, decide) {
  const reason = field("Reason to deny", () => deny.click(), { class: "stops" });
  const deny = button("Deny", () => decide("deny", { reason: reason.value }), { style: "stops" });
  const approve = (label, scope, style) =>
    !refusal && button(label, () => decide("approve", { scope }), { style });
  const rules = request.rules.join(", ");
  return [
    h("h2", null, "Needs approval"),
    scroller(note(quoted(request.reason)), subject(request, lines)),
    refusal && note(refusal, "warning"),
    h(
      "fieldset.actions",
      null,
      approve("Approve", "once", "primary.drives"),
      deny,
      reason,
      rules && approve(`Allow ${rules} in this session`, "session", "drives"),
    ),
  ];
}

/** A request's card. Its buttons start disabled, so a tap meant for the last one cannot approve it. */
export function requestCard(session, shown) {
  const decide = (kind, fields) => session.send({ kind, request: shown.request.seq, ...fields });
  const content = (shown.request.name === "ask" ? question : approval)(shown, decide);
  const card = h("section.request", { "aria-label": "Request" }, content);
  const answers = card.querySelector("fieldset");
  answers.disabled = true;
  setTimeout(() => answers.removeAttribute("disabled"), DISABLED_FOR);
  return card;
}

export function unknownCards(session, unknown) {
  const settle = (seq, happened) => () =>
    session.send({ kind: "settle", started: Number(seq), happened });
  return Object.entries(unknown).map(([seq, summary]) =>
    h(
      "details.unknown",
      null,
      h("summary", null, `Outcome unknown: ${summary}`),
      note("It was cut short, and has not been run again."),
      h(
        "div.actions.drives",
        null,
        button("It happened", settle(seq, true)),
        button("It did not", settle(seq, false)),
      ),
    ),
  );
}
