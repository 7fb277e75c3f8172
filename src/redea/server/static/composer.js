// The box for a message. What is typed survives a failure, a reload and a look at another session.

import { newId } from "./api.js";
import { button, reporting } from "./controls.js";
import { fill, h } from "./dom.js";
import { attachment } from "./pictures.js";

export class Composer {
  id = newId(); // kept until the message changes, so that pressing again cannot send it twice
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
      onpaste: (event) => this.received(event, event.clipboardData),
      ondrop: (event) => this.received(event, event.dataTransfer),
    });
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
    this.element = h("div.composer", null, this.thumbnails, this.input, this.hint, row);
  }

  put(text) {
    this.input.value = text;
    this.changed();
  }

  changed() {
    this.id = newId();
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

  received(event, { files, types }) {
    if (!files.length || (event.type === "paste" && types.includes("text/plain"))) return;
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
    if (this.input.value === text) this.input.value = "";
    this.showAttached(this.attached.filter((one) => !sent.includes(one)));
  }
}
