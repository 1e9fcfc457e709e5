// Keeps a page current: fetches its URL again, and changes only what differs.

import { drawCharts } from "./charts.js";

const REQUEST_TIMEOUT = 5000;
const NOTICE_TIME = 8000;
const main = document.querySelector("main");
const toggle = document.getElementById("live");
const banner = document.getElementById("stale");
let updatedAt = new Date();
let isPaused = false;
let isLeaving = false;
let problem = "";

// Nodes are changed in place, so that focus, selection and scrolling stay. An element with an id
// only ever becomes the element with that id: the button under a finger never turns into another.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") && fresh.hasAttribute("data-keep")) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  for (const child of [...old.children]) if (child.id && !ids.has(child.id)) child.remove();
  const unused = [...old.childNodes];
  const pairs = wanted.map((node) => {
    const at = unused.findIndex((each) => each.nodeName === node.nodeName && each.id === node.id);
    return [at < 0 ? null : unused.splice(at, 1)[0], node];
  });
  for (const node of unused) node.remove();
  pairs.forEach(([kept, node], index) => {
    if (kept) patch(kept, node);
    if (old.childNodes[index] !== (kept ?? node)) old.insertBefore(kept ?? node, old.childNodes[index]);
  });
}

// Returns why the page could not be updated, or "".
async function refresh() {
  let response, page;
  try {
    response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(REQUEST_TIMEOUT) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return "The server does not answer.";
  }
  const isPlainText = response.headers.get("Content-Type")?.startsWith("text/plain");
  if (response.status === 403 && isPlainText) return page.body.textContent.trim().slice(0, 200);
  const fresh = page.querySelector("main[data-refresh]");
  if (response.type === "opaqueredirect") return "You may have been signed out. Reload the page.";
  if (!response.ok || !fresh) {
    return page.getElementById("problem")?.textContent ?? `The server answered with status ${response.status}.`;
  }
  // The form that is being sent must stay as the user saw it.
  if (isLeaving) return "";
  const hadFocus = main.contains(document.activeElement);
  patch(main, fresh);
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  document.title = page.title;
  updatedAt = new Date();
  drawCharts(main);
  return "";
}

function showState() {
  const reason = isPaused ? "Updates are paused." : problem;
  const text = reason && `This page is stale: it is from ${updatedAt.toISOString().slice(11, 19)} UTC. ${reason}`;
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !reason;
  document.body.classList.toggle("stale", Boolean(reason));
  toggle.textContent = isPaused ? "Paused" : problem ? "Retrying" : "Live";
  toggle.className = isPaused ? "pending" : problem ? "failed" : "done";
}

// These belong to one visit, not to the view that a reload or a copied link should give.
const url = new URL(location.href);
for (const name of ["token", "notice", "count"]) url.searchParams.delete(name);
history.replaceState(null, "", url);
setTimeout(() => document.getElementById("notice").replaceChildren(), NOTICE_TIME);

// The server also ignores a repeated change. This spares it the second request.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isLeaving) event.preventDefault();
  isLeaving = true;
  // The user may stop the request.
  setTimeout(() => (isLeaving = false), REQUEST_TIMEOUT);
});

// After Back, a browser puts back what was typed last, which is not what these rows match.
addEventListener("pageshow", (event) => {
  isLeaving = false;
  if (event.persisted) document.getElementById("search")?.reset();
});

if (main.dataset.refresh) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    isPaused = !isPaused;
    showState();
  });
  drawCharts(main);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, main.dataset.refresh * 1000));
    if (!isPaused && !document.hidden) problem = await refresh();
    showState();
  }
}
