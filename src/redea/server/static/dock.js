// What lies below the transcript: requests, messages that wait, and the box for a new one.

import { api } from "./api.js";
import { hintFor, submit } from "./commands.js";
import { Composer } from "./composer.js";
import { actions, button, note } from "./controls.js";
import { h, redraw } from "./dom.js";
import { count, joined, linkTo } from "./format.js";
import { requestCard, unknownCards } from "./requests.js";
import { fork } from "./rewind.js";
import { modeOf } from "./settings.js";

const RESUMABLE = new Set(["failed", "crashed", "interrupted"]);

export class Dock {
  unknown = h("div");
  request = h("div.request-part", { "aria-live": "polite" });
  messages = h("div.messages", { "aria-live": "polite" });
  limit = h("div.drives");
  restriction = h("div");
  setUp = h("div.set-up-part");

  constructor(session) {
    this.session = session;
    this.composer = new Composer(
      session.id,
      "Message",
      (message) => submit(session, message),
      hintFor,
    );
    this.composer.tools.append(this.setUp);
    this.composer.element.classList.add("drives");
    const parts = [this.unknown, this.request, this.messages, this.limit, this.restriction];
    this.element = h("div.dock.column", null, parts, this.composer.element);
  }

  draw({ status, parent, standing, request, restriction, owner, larger_budget }) {
    const { session, composer } = this;
    const isActive = standing.busy && ["running", "waiting", "idle"].includes(status);
    const hadFocus = this.request.contains(document.activeElement);
    redraw(this.request, request, () => request && requestCard(session, request));
    if (
      hadFocus &&
      !this.request.contains(document.activeElement) &&
      matchMedia("(pointer: fine)").matches
    ) {
      composer.input.focus();
    }
    redraw(this.unknown, standing.unknown, (unknown) => unknownCards(session, unknown));
    const isHeldUp = status === "waiting";
    redraw(this.messages, [standing.messages, isHeldUp], () =>
      standing.messages.map((one) => this.message(one, isHeldUp)),
    );
    redraw(
      this.limit,
      [status, larger_budget],
      () => status === "limit" && this.afterLimit(larger_budget),
    );
    redraw(
      this.restriction,
      [restriction, isActive, owner],
      () => restriction && this.restricted(restriction, { parent, isActive, owner }),
    );
    redraw(this.setUp, joined(standing.model, modeOf(standing)), (label) =>
      button(label, () => session.chooseSettings(), {
        style: "quiet.set-up",
        title: "Model and mode",
      }),
    );
    composer.input.placeholder = session.question
      ? "Your answer"
      : isActive
        ? "Steer the run"
        : "Message, /command or !shell";
    redraw(composer.extra, [isActive, RESUMABLE.has(status)], ([, isResumable]) => [
      isActive && button("Interrupt", () => session.interrupt()),
      isActive &&
        button("Queue", () => composer.send({ queue: true }), {
          title: "Send it once this task is done",
        }),
      isResumable && button("Resume", () => session.send({ kind: "resume" })),
    ]);
  }

  message({ id, text, queue, images }, isHeldUp) {
    const { session, composer } = this;
    async function withdraw() {
      await api(`${session.path}/withdraw`, { message: id });
      // This also gives the draft a new id, since the server would ignore the withdrawn one.
      const typed = composer.input.value;
      composer.put(typed && typed !== text ? `${text}\n${typed}` : text);
      composer.input.focus();
      session.refresh();
    }
    const when = queue ? "Queued" : isHeldUp ? "After the request is answered" : "Next";
    const said = joined(text || "a message", images > 0 && count(images, "picture"));
    const takeBack = button("Withdraw", withdraw, { style: "quiet.drives" });
    return h(
      "div.message",
      null,
      h("p.note", { title: text }, h("b", null, `${when}: `), said),
      takeBack,
    );
  }

  afterLimit(larger) {
    const { session } = this;
    if (!larger) {
      const why =
        "This server allows a session no more. A fork has the same conversation and a new budget.";
      return h(
        "div.card",
        null,
        note(why),
        !session.me.token.session && button("Go on in a fork", () => fork(session, null)),
      );
    }
    const isRaised = Object.keys(larger).length > 0;
    async function goOn() {
      if (isRaised) await session.change([larger]);
      await session.send({ kind: "resume" });
    }
    const label = isRaised ? "Raise the limit and go on" : "Resume";
    return h("div.card", null, note("The run stopped at a limit."), button(label, goOn));
  }

  restricted({ reason, command }, { parent, isActive, owner }) {
    const { session } = this;
    const lead = owner ? "Another process has it. Once that has ended, run " : "To drive it, run ";
    return h(
      "div.restriction",
      null,
      note([
        reason,
        parent && [" ", h("a", { href: linkTo({ session: parent }) }, "Go to its parent")],
      ]),
      command && note([lead, h("code", null, command), " in a terminal."]),
      isActive && actions(button("Interrupt", () => session.interrupt(), { style: "stops" })),
    );
  }
}
