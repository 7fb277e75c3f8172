// Pictures are drawn on canvases, so the page's policy need not allow images from data.

import { api } from "./api.js";
import { note } from "./controls.js";
import { fill, h } from "./dom.js";

const LARGEST = 1_000_000; // bytes that are sent as they are
const SIDE = 1568; // pixels; the server scales anything larger to this

function drawn(bitmap, label) {
  const scale = Math.min(1, SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = h("canvas.picture", { width, height, role: "img", "aria-label": label });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

/** An element that fills with the picture at this path of the API. */
export function picture(path, label) {
  const box = h("div");
  api(path)
    .then(createImageBitmap)
    .then((bitmap) => fill(box, drawn(bitmap, label)))
    .catch(() => fill(box, note(`${label}: it cannot be shown here.`)));
  return box;
}

/** The pictures of a transcript's item. */
export function picturesOf(path, { seq, pictures = 0 }) {
  const one = (_, index) =>
    picture(`${path}/pictures/${seq}?index=${index}`, `Picture ${index + 1}`);
  return pictures > 0 && h("div.pictures", null, Array.from({ length: pictures }, one));
}

const asDataUrl = (file) =>
  new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done(reader.result);
    reader.onerror = () => fail(reader.error);
    reader.readAsDataURL(file);
  });

/** A chosen file as a canvas to show, and as base64 to send. */
export async function attachment(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(
      `${file.name} is not a picture that can be attached. Use PNG, JPEG, GIF or WebP.`,
    );
  });
  const canvas = drawn(bitmap, file.name);
  const isUsual = /^image\/(png|jpeg|gif|webp)$/.test(file.type);
  const url =
    isUsual && file.size <= LARGEST ? await asDataUrl(file) : canvas.toDataURL("image/webp", 0.9);
  return { name: file.name, canvas, data: url.slice(url.indexOf(",") + 1) };
}
