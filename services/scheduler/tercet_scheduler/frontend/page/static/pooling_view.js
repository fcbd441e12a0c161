// What takes the chat's place when the model gives vectors or scores: a form that calls its main route.

import { element } from "./dom.js";
import { requestForm } from "./request_form.js";

const TASKS = {
  embed: { title: "This model gives embeddings", path: "/v1/embeddings" },
  classify: { title: "This model gives scores", path: "/classify" },
};

const view = document.getElementById("pooling");
let shownTask = "generate";

export function isPooling(task) {
  return task in TASKS;
}

/** A cell may be restarted with another model, so this is called at every poll. */
export function showTask(task) {
  if (task === shownTask) return;
  shownTask = task;
  view.hidden = !isPooling(task);
  document.getElementById("chat-link").textContent = view.hidden ? "Chat" : "Try";
  if (view.hidden) return;
  const { title, path } = TASKS[task];
  const reference = element("a", { href: "docs" }, "the API reference");
  view.replaceChildren(
    element("h2", {}, title),
    element("p.muted", {}, `It does not chat. This form calls ${path}, and `, reference, " has one for reranking."),
    requestForm("POST", path, { input: ["A prism refracts light."] }),
  );
}
