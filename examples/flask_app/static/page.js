"use strict";

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const secondsSince = (began) => (performance.now() - began) / 1000;

async function ask(path, { timeout = 5, ...options } = {}) {
  try {
    const response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(timeout * 1000), ...options });
    return { ok: response.ok, status: response.status, body: await response.json() };
  } catch {
    return { ok: false, status: 0, body: { error: "The server does not answer." } };
  }
}

function write(element, text, className = "") {
  if (element.textContent !== text) element.textContent = text;
  return Object.assign(element, { className });
}

const item = (text, className) => write(document.createElement("li"), text, className);
// Not `disabled`, which would take the keyboard's focus away.
const enable = (button, isEnabled) => button.setAttribute("aria-disabled", !isEnabled);
const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

// Looking up a user

let lookups = 0;

$("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const number = ++lookups;
  write($("user"), "Looking…");
  // As text: JavaScript would round a number above 2^53.
  const { ok, body } = await ask(`users/${$("user-id").value.trim()}`, { timeout: 20 });
  if (number !== lookups) return;
  if (ok) write($("user"), `${body.name}, ${body.email ?? "no email address"}`);
  else write($("user"), body.error, "failed");
});

// Slow calls

const BUDGET = 4;
const WORKERS = 3;
// A browser opens six connections to a server. With more slow calls, the ping would wait in the browser.
const MOST_CALLS = 5;
const FINISHED_LINES = 8;
const callButtons = document.querySelectorAll("[data-seconds]");
let running = 0;
let calls = 0;

function countRunning(change) {
  running += change;
  for (const button of callButtons) enable(button, running + Number(button.dataset.count) <= MOST_CALLS);
}

async function slowCall(seconds) {
  const name = `Call ${++calls} (${seconds} s)`;
  const line = item(`${name}…`, "running");
  const foundNoWorker = running >= WORKERS;
  $("calls").prepend(line);
  countRunning(1);
  const began = performance.now();
  const { ok, status, body } = await ask(`slow?seconds=${seconds}&timeout=${BUDGET}`, { timeout: BUDGET + 5 });
  countRunning(-1);
  const took = secondsSince(began);
  let text = ok ? body.report : body.error;
  if (ok && took > seconds + 0.5) text += ", after a wait for a worker";
  if (status === 503) text = "no worker was free, so it never started";
  if (status === 504) {
    // A call that fits its budget can only have run out by waiting.
    const waited = foundNoWorker || seconds < BUDGET ? "waited for a worker first, and then " : "";
    text = `it ${waited}ran past its ${BUDGET} s budget`;
  }
  write(line, `${name}: ${status || "failed"} after ${took.toFixed(1)} s: ${text}`, ok ? "" : "failed");
  const older = [...$("calls").children].filter((each) => each !== line && each.className !== "running");
  for (const each of older.slice(FINISHED_LINES - 1)) each.remove();
}

for (const button of callButtons) {
  button.addEventListener("click", () => {
    if (!isEnabled(button)) return;
    for (let n = 0; n < button.dataset.count; n++) slowCall(Number(button.dataset.seconds));
  });
}

// The campaign. The server knows which one is the latest, so every tab shows the same.

let campaign = null;
let isSending = false;
let refusal = "";

function showCampaign() {
  if (!campaign) return write($("counts"), "Not started.");
  const { id, status, total, success, fail, memo, reasons } = campaign;
  Object.assign($("bar"), { max: total || 1, value: success + fail });
  write($("counts"), `${status}: ${success} sent and ${fail} failed, of ${total}. ${memo}`);
  $("reasons").replaceChildren(...Object.entries(reasons).map(([why, count]) => item(`${count} failed: ${why}`, "failed")));
  Object.assign($("details"), { href: `ops/tasks/${id}`, hidden: false });
}

async function readCampaign() {
  const { ok, body } = await ask("campaigns");
  if (ok) {
    campaign = body[0] ?? null;
    showCampaign();
  }
  const hasEnded = ["done", "failed", "cancelled"].includes(campaign?.status);
  write($("campaign-problem"), ok ? refusal : `${body.error} This page keeps trying.`, "failed");
  write($("campaign"), hasEnded ? "Send the coupon again…" : "Send a coupon to every active user");
  enable($("campaign"), ok && !isSending && (!campaign || hasEnded));
}

$("campaign").addEventListener("click", async () => {
  if (!isEnabled($("campaign"))) return;
  const seen = campaign;
  if (seen && !confirm("This coupon has been sent before. Every user who has it gets a second one. Send it again?")) return;
  isSending = true;
  enable($("campaign"), false);
  const { ok, status, body } = await ask(`campaigns?seen=${seen?.id ?? 0}`, { method: "POST" });
  // With no answer, it may have started. The next reading shows whether it has.
  refusal = ok || !status ? "" : body.error;
  isSending = false;
});

// Watching. One request at a time, because the slow calls may hold the other connections.

async function readPing() {
  const began = performance.now();
  const { ok } = await ask("ping");
  write($("ping"), ok ? `${Math.round(secondsSince(began) * 1000)} ms` : "no answer", ok ? "" : "failed");
}

async function readWorkers() {
  const { ok, body } = await ask("workers");
  $("workers").replaceChildren(...(ok ? body : []).map((worker) => {
    const time = worker.busy_for === null ? "" : ` for ${worker.busy_for.toFixed(1)} s`;
    return item(`Worker ${worker.index}: ${worker.state}${time}`, worker.state);
  }));
}

async function watch() {
  for (;;) {
    const began = performance.now();
    // While a request hangs, the last ping says nothing about the server.
    const late = setInterval(() => write($("ping"), `no answer for ${Math.round(secondsSince(began))} s`, "failed"), 1000);
    await readPing();
    await readCampaign();
    await readWorkers();
    clearInterval(late);
    await pause(250);
  }
}

watch();
