// The live view of the cell. It polls while its tab is visible.

import { getJson } from "./api.js";
import { element, updateChildren } from "./dom.js";
import { bytes, count, duration, percent, plural } from "./format.js";
import { isPooling, showTask } from "./pooling_view.js";

const POLL_MS = 1000;
const NUM_RATES = 60;
const ROLES = { both: "prefill and decode", prefill: "prefill", decode: "decode" };

const view = document.getElementById("cell-view");
const errorBox = document.getElementById("cell-error");
const stateBadge = document.getElementById("state");

let rates = Array(NUM_RATES).fill(0); // Tokens a second at each poll, oldest first. A pooling model's are its input.
let previous = null; // The last poll's `time` and `tokens`.

async function poll() {
  if (document.hidden) previous = null;
  else await refresh();
  setTimeout(poll, POLL_MS);
}

async function refresh() {
  try {
    const status = await getJson("page/status");
    const pools = isPooling(status.task);
    if (status.task) showTask(status.task);
    recordRate(Number(pools ? status.prompt_tokens : status.generation_tokens));
    const panels = pools ? [activity, workers] : [activity, workers, caches, handovers, drafts];
    updateChildren(view, panels.map((build) => build(status)));
    showState(status.ready ? "Ready" : "Not ready", status.ready ? "good" : "warning");
    errorBox.hidden = true;
  } catch (error) {
    previous = null;
    showState("No status", "bad");
    errorBox.textContent = `${error.message}${view.firstChild ? " The figures below are out of date." : ""}`;
    errorBox.hidden = false;
  }
}

function recordRate(tokens) {
  const time = performance.now() / 1000;
  // The count falls when the scheduler restarts.
  const rate = previous && tokens >= previous.tokens ? (tokens - previous.tokens) / (time - previous.time) : 0;
  rates = [...rates.slice(1), rate];
  previous = { time, tokens };
}

function showState(text, tone) {
  stateBadge.className = `badge ${tone}`;
  updateChildren(stateBadge, [new Text(text)]); // Unchanged text is not announced again.
}

function activity(status) {
  return panel(
    "Activity",
    element("p.muted", {}, `${status.model} · Tercet ${status.version}`),
    figures({
      "Tokens/s": count(rates.at(-1)),
      Running: count(status.requests_running),
      Waiting: count(status.requests_waiting),
    }),
    rateChart(isPooling(status.task) ? "Input" : "Output"),
  );
}

function rateChart(subject) {
  const peak = Math.max(...rates);
  const bars = rates.map((rate) => {
    const bar = element("span");
    bar.style.height = `${peak && (100 * rate) / peak}%`;
    return bar;
  });
  const label = `${subject} over the last minute, with a peak of ${count(peak)} tokens/s`;
  return element("div.chart", { role: "img", "aria-label": label, title: label }, ...bars);
}

function workers(status) {
  const items = status.workers.map(worker);
  return panel("Workers", items.length ? element("ul", {}, ...items) : element("p.muted", {}, "None yet."));
}

function worker(status) {
  if (!status.live) return member(status, badge("bad", "down"));
  const { kv_blocks_used: used, kv_blocks_total: total, data_ranks: ranks } = status;
  const parts = [
    `${count(status.requests_running)} running`,
    `${count(status.requests_waiting)} waiting`,
    `${plural(status.tokens_computed, "token")} computed`,
    ranks.length > 1 && `running by data rank: ${ranks.map((rank) => rank.requests_running).join(", ")}`,
    status.pipeline_stages > 1 && `${status.pipeline_stages} pipeline stages`,
  ];
  return member(
    status,
    status.draining ? badge("warning", "draining") : badge("good", ROLES[status.role]),
    total > 0 && meter("KV cache", used, total, `${count(used)} of ${plural(total, "block")}`),
    element("p.muted", {}, parts.filter(Boolean).join(" · ")),
  );
}

function caches(status) {
  const { cached_tokens: cached, prompt_tokens: prompt } = status;
  const total = (field) => status.workers.reduce((sum, each) => sum + each[field], 0);
  return panel(
    "Caches",
    figures({
      "KV in use": percent(total("kv_blocks_used"), total("kv_blocks_total")),
      "Prefix hits": percent(cached, prompt),
      Preemptions: count(status.preemptions),
    }),
    meter("Prefix cache", cached, prompt, `${count(cached)} of ${plural(prompt, "prompt token")}`),
  );
}

function handovers(status) {
  const failures = plural(status.kv_transfer_failures, "failure");
  const migrations = plural(status.migrations, "sequence");
  return panel(
    "Hand-overs",
    figures({
      Completed: count(status.handovers),
      "KV moved": bytes(status.kv_transfer_bytes),
      "Total time": duration(status.kv_transfer_seconds),
    }),
    element("p.muted", {}, `${failures} · ${migrations} moved off lost or draining workers`),
  );
}

function drafts(status) {
  const { draft_tokens: verified, draft_tokens_accepted: accepted } = status;
  if (!status.drafters.length) return panel("Drafts", element("p.muted", {}, "This cell has no drafter."));
  const drafter = (each) => member(each, each.live ? badge("good", "live") : badge("bad", "down"));
  return panel(
    "Drafts",
    figures({ Verified: count(verified), Accepted: count(accepted), Acceptance: percent(accepted, verified) }),
    element("ul", {}, ...status.drafters.map(drafter)),
  );
}

function panel(title, ...children) {
  return element("section.panel", { "aria-label": title }, element("h2", {}, title), ...children);
}

function figures(values) {
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", {}, ...Object.entries(values).map(figure));
}

/** A worker or a drafter, as an item of a list. */
function member({ address, detail }, state, ...children) {
  const heading = element("div.spread", {}, element("code", {}, address), state);
  return element("li", {}, heading, element("p.muted", {}, detail), ...children);
}

function badge(tone, text) {
  return element(`span.badge.${tone}`, {}, text);
}

function meter(name, part, whole, text) {
  const fill = element("span");
  fill.style.width = `${whole && (100 * part) / whole}%`;
  const caption = element("div.spread", {}, element("span", {}, name), element("span.muted", {}, text));
  return element("div.meter", {}, caption, element("div.track", {}, fill));
}

poll();
