// The conversation: its turns, the box for the next message, and the one reply that may be streaming.

import { hasImages, takeImages, whenImagesAreRead } from "./attachments.js";
import { element } from "./dom.js";
import { buildRequest, checkOptions } from "./options.js";
import { Reply } from "./reply.js";

const FOLLOW_MARGIN_PIXELS = 40;

const byId = (id) => document.getElementById(id);
const messageBox = byId("message");
const transcript = byId("transcript");

let turns = []; // Each has the user's `content`, its `replies` and its `node`.
let streaming = null; // The AbortController of the reply that is streaming.
let isFollowing = true; // Whether the transcript scrolls to show new text.

async function send() {
  await whenImagesAreRead();
  const text = messageBox.value;
  if (streaming || !(text.trim() || hasImages()) || !checkOptions()) return;
  const images = takeImages();
  const node = element(
    "div.turn",
    {},
    element("div.images", {}, ...images.map((image) => image.thumbnail)),
    element("div.text.prompt", { dir: "auto" }, text),
  );
  const turn = { content: contentOf(text, images), replies: [], node };
  turns.push(turn);
  byId("turns").append(node);
  messageBox.value = "";
  answer(turn);
}

/** Images go first, where models expect them. */
function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function answer(turn) {
  if (!checkOptions()) return;
  const history = turns.slice(0, turns.indexOf(turn)).flatMap(messagesOf);
  addReply(turn, buildRequest([...history, { role: "user", content: turn.content }]));
}

/** A turn counts with its last answer. One with none is left out, as many templates need roles to alternate. */
function messagesOf(turn) {
  const answered = turn.replies.findLast((reply) => reply.message);
  return answered ? [{ role: "user", content: turn.content }, answered.message] : [];
}

async function addReply(turn, request, original) {
  const reply = new Reply(request, {
    original,
    onRepeat: () => addReply(turn, reply.request, reply),
    onRegenerate: () => answer(turn),
  });
  turn.replies.push(reply);
  turn.node.append(reply.node);
  streaming = new AbortController();
  isFollowing = turn === turns.at(-1);
  reply.node.scrollIntoView({ block: "nearest" });
  showControls();
  byId("announcer").textContent = "";
  await reply.stream(streaming.signal);
  streaming = null;
  showControls();
  if (reply.node.isConnected) byId("announcer").textContent = reply.announcement;
}

function stop() {
  streaming?.abort();
}

function showControls() {
  const focused = document.activeElement;
  byId("send").hidden = Boolean(streaming);
  byId("stop").hidden = !streaming;
  for (const button of transcript.querySelectorAll("button")) button.disabled = Boolean(streaming);
  if (focused.hidden || focused.disabled) messageBox.focus({ preventScroll: true });
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
messageBox.addEventListener("keydown", (event) => {
  // With an input method, Enter confirms a word. Safari reports that only through keyCode 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", stop);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !event.target.closest("dialog")) stop();
});
byId("new-chat").addEventListener("click", () => {
  stop();
  takeImages();
  turns = [];
  byId("turns").replaceChildren();
  messageBox.focus();
});

// Scrolling up stops the following, and returning to the end resumes it.
let lastScrollTop = 0;
transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  if (scrollHeight - scrollTop - clientHeight < FOLLOW_MARGIN_PIXELS) isFollowing = true;
  else if (scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = scrollTop;
});
const follower = new ResizeObserver(() => {
  if (isFollowing) transcript.scrollTop = transcript.scrollHeight;
});
follower.observe(byId("turns"));
follower.observe(transcript);
