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

// Finding what blocks

const hashButtons = document.querySelectorAll("[data-hash]");

async function hash(where) {
  write($(where), "Hashing…");
  let reply = null;
  let slowest = 0;
  ask(`hash/${where}`, { timeout: 30 }).then((answer) => (reply = answer));
  while (!reply) {
    const began = performance.now();
    await ask("ping", { timeout: 30 });
    slowest = Math.max(slowest, secondsSince(began));
    await pause(50);
  }
  const text = `${where === "blocking" ? "In the web worker" : "Offloaded"}: the slowest ping took ${Math.round(slowest * 1000)} ms.`;
  write($(where), reply.ok ? text : reply.body.error, reply.ok && where === "offloaded" ? "" : "failed");
}

async function readBlockingLines() {
  const text = await fetch("ops/blocking", { signal: AbortSignal.timeout(5000) }).then((reply) => reply.text()).catch(() => "");
  const lines = new DOMParser().parseFromString(text, "text/html").querySelectorAll("#lines .place");
  if (lines.length) write($("lines"), [...lines].map((line) => line.textContent).join(", "));
}

for (const button of hashButtons) {
  button.addEventListener("click", async () => {
    if (!isEnabled(button)) return;
    for (const each of hashButtons) enable(each, false);
    await hash(button.dataset.hash);
    for (const each of hashButtons) enable(each, true);
  });
}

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

// The campaign. The server has the list, so every tab shows the same.

const COUPON = 7;
const isUnfinished = ({ status }) => ["pending", "running", "paused"].includes(status);
let campaigns = [];
let isSending = false;
// What became of the last click. It is shown until the campaigns' statuses change.
let lastClick = null;

function showCampaigns() {
  const unfinished = campaigns.filter(isUnfinished);
  const shown = unfinished.findLast(({ status }) => status === "running") ?? unfinished[0] ?? campaigns[0];
  $("details").hidden = !shown;
  $("others").hidden = unfinished.length < 2;
  write($("others"), `See all ${unfinished.length} unfinished campaigns`);
  const { id, params, status, total = 0, success = 0, fail = 0, memo, reasons = {}, in_doubt: inDoubt } = shown ?? {};
  Object.assign($("bar"), { max: total || 1, value: success + fail });
  const ended = inDoubt ? `${success} sent, ${inDoubt} in doubt and ${fail - inDoubt} failed` : `${success} sent and ${fail} failed`;
  write($("counts"), shown ? `Coupon ${params?.coupon ?? COUPON}, ${status}: ${ended}, of ${total}. ${memo}` : "Not started.");
  const lines = Object.entries(reasons).map(([why, count]) => item(`${count} failed: ${why}`, "failed"));
  if (inDoubt) lines.push(item(`${inDoubt} in doubt: cut off by a crash or a timeout, so they may have been sent`));
  $("reasons").replaceChildren(...lines);
  $("details").href = `ops/tasks/${id}`;
}

async function readCampaigns() {
  const { ok, body } = await ask("campaigns");
  if (ok) {
    campaigns = body;
    showCampaigns();
    const statuses = campaigns.map(({ id, status }) => `${id} ${status}`).join();
    if (lastClick && (lastClick.statuses ??= statuses) !== statuses) lastClick = null;
  }
  const problems = [ok ? "" : `${body.error} This page keeps trying.`, lastClick?.text];
  write($("campaign-problem"), problems.filter(Boolean).join(" "), "failed");
  enable($("campaign"), ok && !isSending && !campaigns.some(isUnfinished));
}

// Returns what went wrong, if anything did.
async function startCampaign() {
  const seen = campaigns[0]?.id ?? 0;
  const isInDoubt = campaigns.some((each) => each.in_doubt && (each.params?.coupon ?? COUPON) === COUPON);
  const sent = await ask(`coupons/${COUPON}`);
  if (!sent.ok) return "Your click started nothing, because the server gave no answer.";
  const warning = `This coupon ${sent.body.users ? "has" : "may have"} been sent before. Every user who has it gets a second one.`;
  if ((sent.body.users || isInDoubt) && !confirm(`${warning} Send it again?`)) return "";
  const { ok, status, body } = await ask(`campaigns?coupon=${COUPON}&seen=${seen}`, { method: "POST" });
  if (ok) return "";
  return status ? body.error : "Your click got no answer. If it started a campaign, that shows here.";
}

$("campaign").addEventListener("click", async () => {
  if (!isEnabled($("campaign"))) return;
  [isSending, lastClick] = [true, null];
  enable($("campaign"), false);
  lastClick = { text: await startCampaign() };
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
    await readCampaigns();
    await readWorkers();
    if ($("blocking").textContent) await readBlockingLines();
    clearInterval(late);
    await pause(250);
  }
}

watch();
