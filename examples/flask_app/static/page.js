"use strict";

const $ = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function ask(path, options) {
  try {
    const response = await fetch(path, { cache: "no-store", ...options });
    return { ok: response.ok, status: response.status, body: await response.json() };
  } catch {
    return { ok: false, status: 0, body: { error: "The server does not answer." } };
  }
}

function write(element, text, className = "") {
  return Object.assign(element, { textContent: text, className });
}

$("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const { ok, body } = await ask(`users/${$("user-id").valueAsNumber}`);
  if (ok) write($("user"), `${body.name}, ${body.email ?? "no email address"}`);
  else write($("user"), body.error, "failed");
});

// A browser opens six connections to a server. With more slow calls, the ping would wait in the browser.
const MOST_CALLS = 5;
const callButtons = document.querySelectorAll("[data-seconds]");
const REASONS = { 503: "the pool is full; it never started", 504: "it ran past its budget" };
let calls = 0;

function countCalls(change) {
  calls += change;
  for (const button of callButtons) button.disabled = calls + Number(button.dataset.count) > MOST_CALLS;
}

async function slowCall(seconds) {
  const line = write(document.createElement("li"), `A ${seconds} s call…`);
  $("calls").prepend(line);
  $("calls").children[8]?.remove();
  countCalls(1);
  const began = performance.now();
  const { ok, status, body } = await ask(`slow?seconds=${seconds}&timeout=4`);
  countCalls(-1);
  const took = ((performance.now() - began) / 1000).toFixed(1);
  const text = ok ? body.report : (REASONS[status] ?? body.error);
  write(line, `${status} after ${took} s: ${text}`, ok ? "" : "failed");
}

for (const button of callButtons) {
  button.addEventListener("click", () => {
    for (let n = 0; n < button.dataset.count; n++) slowCall(button.dataset.seconds);
  });
}

$("campaign").addEventListener("click", async () => {
  $("campaign").disabled = true;
  let { ok, body } = await ask("campaigns", { method: "POST" });
  const url = body.url;
  while (ok) {
    ({ ok, body } = await ask(url));
    if (!ok) break;
    Object.assign($("bar"), { max: body.total || 1, value: body.success + body.fail });
    write($("counts"), `${body.status}: ${body.success} sent and ${body.fail} failed, of ${body.total}. ${body.memo}`);
    if (["done", "failed", "cancelled"].includes(body.status)) break;
    await pause(200);
  }
  if (!ok) write($("counts"), body.error, "failed");
  $("campaign").disabled = false;
});

async function watch() {
  for (;;) {
    const began = performance.now();
    const ping = await ask("ping");
    write($("ping"), ping.ok ? `${Math.round(performance.now() - began)} ms` : "no answer", ping.ok ? "" : "failed");
    const { ok, body } = await ask("workers");
    $("workers").replaceChildren(...(ok ? body : []).map((worker) => {
      const time = worker.busy_for === null ? "" : ` for ${worker.busy_for.toFixed(1)} s`;
      return write(document.createElement("li"), `Worker ${worker.index}: ${worker.state}${time}`, worker.state);
    }));
    await pause(250);
  }
}

watch();
