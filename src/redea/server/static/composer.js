// The box for a message. What is typed survives a failure, a reload and a look at another session.

import { newId } from "./api.js";
import { button, reporting, toast } from "./controls.js";
import { fill, h } from "./dom.js";
import { attachment } from "./pictures.js";

// A file may be dropped anywhere. Left to itself, the browser would open it in place of the page.
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  const detail = [...event.dataTransfer.files];
  if (!detail.length) return;
  event.preventDefault();
  const box = document.querySelector(".composer");
  if (box?.offsetWidth) box.dispatchEvent(new CustomEvent("dropped", { detail }));
  else toast("There is no message box here to attach that to.");
});

export class Composer {
  attached = [];
  thumbnails = h("div.thumbnails");
  hint = h("p.note.hint");
  extra = h("div.extra");

  /** `hintFor` says what a text will do, if that is anything but to go to the model. */
  constructor(key, label, submit, hintFor = () => "") {
    Object.assign(this, { slot: `redea-draft-${key}`, submit, hintFor });
    this.input = h("textarea", {
      rows: 1,
      "aria-label": label,
      placeholder: label,
      oninput: () => this.changed(),
      onkeydown: (event) => this.pressed(event),
      onpaste: (event) => this.pasted(event),
    });
    // Kept until the message changes, so that sending again, even after a reload, cannot double it.
    this.id = sessionStorage.getItem(`id-of-${this.slot}`) ?? newId();
    this.input.value = sessionStorage.getItem(this.slot) ?? "";
    const onchange = () => {
      this.attach([...chooser.files]);
      chooser.value = "";
    };
    const chooser = h("input", {
      type: "file",
      accept: "image/*",
      multiple: true,
      hidden: true,
      onchange,
    });
    const attach = button("Attach", () => chooser.click(), {
      style: "quiet",
      title: "Attach a picture",
    });
    this.tools = h("div.tools", null, chooser, attach);
    this.go = button("Send", () => this.send(), { style: "primary" });
    const row = h("div.row", null, this.tools, this.extra, this.go);
    const ondropped = ({ detail }) => this.attach(detail);
    this.element = h("div.composer", { ondropped }, this.thumbnails, this.input, this.hint, row);
  }

  put(text) {
    this.input.value = text;
    this.changed();
  }

  changed() {
    this.id = newId();
    sessionStorage.setItem(`id-of-${this.slot}`, this.id);
    sessionStorage.setItem(this.slot, this.input.value);
    this.input.rows = Math.min(this.input.value.split("\n").length, 8);
    fill(this.hint, this.hintFor(this.input.value));
  }

  pressed(event) {
    const hasKeyboard = matchMedia("(pointer: fine)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    this.go.click();
  }

  pasted(event) {
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/plain")) return;
    event.preventDefault();
    this.attach([...files]);
  }

  attach(files) {
    return reporting(async () => {
      for (const file of files) {
        const made = await attachment(file);
        this.showAttached([...this.attached, made]);
      }
    });
  }

  showAttached(attached) {
    this.attached = attached;
    const thumbnail = (one) => {
      const remove = () => this.showAttached(this.attached.filter((other) => other !== one));
      return h(
        "div",
        null,
        one.canvas,
        button("×", remove, { "aria-label": `Remove ${one.name}` }),
      );
    };
    fill(this.thumbnails, attached.map(thumbnail));
    this.changed();
  }

  async send(options) {
    const [text, sent] = [this.input.value, this.attached];
    if (!text.trim()) {
      if (sent.length) throw new Error("Write a message to go with the picture.");
      return this.input.focus();
    }
    await this.submit({ id: this.id, text, images: sent.map(({ data }) => data), ...options });
    // Whatever was typed meanwhile stays, without the part that has been sent.
    if (this.input.value.startsWith(text)) this.input.value = this.input.value.slice(text.length);
    this.showAttached(this.attached.filter((one) => !sent.includes(one)));
  }
}
