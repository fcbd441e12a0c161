// The images that wait to be sent with the next message. They can be chosen, pasted or dropped.

import { button, element } from "./dom.js";

const THUMBNAIL_PIXELS = 192; // Twice its height on the page, for dense screens.

const byId = (id) => document.getElementById(id);
const chooser = byId("image-chooser");
const problem = byId("attachment-error");

let waiting = []; // Each has its data `url`, its `thumbnail` and its `node` in the composer.
let reading = Promise.resolve(); // Files are read one after another, so that they keep their order.

/** Resolves once every file that was given so far has been read. */
export function whenImagesAreRead() {
  return reading;
}

export function hasImages() {
  return waiting.length > 0;
}

/** Remove the waiting images from the composer, and return them. */
export function takeImages() {
  const taken = waiting;
  waiting = [];
  byId("attachments").replaceChildren();
  problem.hidden = true;
  return taken;
}

function attachAll(files) {
  problem.hidden = true;
  for (const file of files) {
    reading = reading.then(() => attach(file)).catch(() => {
      problem.textContent = `${file.name} cannot be read as an image.`;
      problem.hidden = false;
    });
  }
}

async function attach(file) {
  const image = { thumbnail: await drawThumbnail(file), url: await readAsDataUrl(file) };
  const remove = button("×", () => {
    waiting = waiting.filter((each) => each !== image);
    image.node.remove();
    byId("message").focus();
  });
  remove.setAttribute("aria-label", `Remove ${file.name}`);
  image.node = element("div.attachment", {}, image.thumbnail, remove);
  waiting.push(image);
  byId("attachments").append(image.node);
}

/** A canvas needs no URL, so the Content-Security-Policy need not allow images from data: or blob:. */
async function drawThumbnail(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, THUMBNAIL_PIXELS / bitmap.height, (3 * THUMBNAIL_PIXELS) / bitmap.width);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas.thumbnail", { width, height, role: "img", "aria-label": file.name });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas;
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", reject);
    reader.readAsDataURL(file);
  });
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attachAll([...chooser.files]);
  chooser.value = ""; // Or choosing the same file again would not count as a change.
  byId("message").focus();
});
byId("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A word processor or a spreadsheet copies a picture of the text along with the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachAll([...files]);
});
byId("chat").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
byId("chat").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachAll([...event.dataTransfer.files]);
});
