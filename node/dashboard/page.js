"use strict";

// The server holds each reply back for this long, or until the node ends. A hidden tab needs few.
const WAIT_SECONDS = { visible: 2, hidden: 20 };
const RETRY_MS = 2000;
const PATIENCE_MS = 8000;

// Changes only what differs, so that selections, scrolling and open sections survive a refresh.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.childNodes.length !== fresh.childNodes.length) {
    shown.replaceWith(fresh);
  } else if (shown.nodeType === Node.TEXT_NODE) {
    shown.data = fresh.data;
  } else {
    for (const name of shown.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
    const children = [...shown.childNodes];
    [...fresh.childNodes].forEach((child, at) => patch(children[at], child));
  }
}

// The node that this tab is of. Until that has a status, only its home is known.
const own = { ...document.querySelector("main").dataset };
let heardAt = new Date();
let asking = new AbortController();

function isOwn({ home, node }) {
  return own.node && node ? own.node === node : own.home === home;
}

// Shows the notice with this id, if any. Under a notice, a node that had not ended no longer looks alive.
function setNotice(id) {
  const hasEnded = "ended" in document.querySelector("main").dataset;
  const isStale = Boolean(id) && !hasEnded;
  document.getElementById("lost").hidden = !isStale;
  document.getElementById("replaced").hidden = id !== "replaced";
  document.querySelector("#lost time").textContent = heardAt.toLocaleString();
  document.body.classList.toggle("stale", isStale);
  if (isStale) document.title = `No answer · ${document.querySelector(".name").textContent} · dgrpo`;
}

// Takes one reply, and returns whether the server will go on answering.
async function refresh(seconds) {
  asking = new AbortController();
  const signal = AbortSignal.any([asking.signal, AbortSignal.timeout(1000 * seconds + PATIENCE_MS)]);
  const reply = await fetch(location.href, { headers: { Prefer: `wait=${seconds}` }, signal });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  const main = fresh.querySelector("main");
  // Another node has another token.
  if (reply.status === 401 || !isOwn(main.dataset)) {
    setNotice("replaced");
    return false;
  }
  const isLast = "last" in main.dataset;
  own.node ||= main.dataset.node;
  patch(document.querySelector("main"), main);
  [document.title, heardAt] = [fresh.title, new Date()];
  setNotice(null);
  return !isLast;
}

async function follow() {
  for (let isAnswering = true; ; ) {
    try {
      isAnswering = await refresh(isAnswering ? WAIT_SECONDS[document.visibilityState] : 0);
    } catch {
      isAnswering = false;
      if (asking.signal.aborted) continue;
      setNotice("lost");
    }
    if (!isAnswering) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Shows the values of the round under the pointer.
function read(event) {
  const [cursor, reading] = ["cursor", "reading"].map((id) => document.getElementById(id));
  const figure = event.target.closest("figure");
  const plot = figure?.querySelector(".plot").getBoundingClientRect();
  cursor.hidden = reading.hidden = !plot || event.clientY < plot.top || event.clientY > plot.bottom;
  if (reading.hidden) return;

  const x = (100 * (event.clientX - plot.left)) / plot.width;
  const nearer = (one, other) => (Math.abs(other[0] - x) < Math.abs(one[0] - x) ? other : one);
  const [at, rounds, values] = JSON.parse(figure.dataset.readings).reduce(nearer);
  const legend = figure.querySelector(".legend").cloneNode(true);
  [...legend.children].forEach((item, line) => {
    if (values[line] === null) item.remove();
    else item.querySelector("b").textContent = values[line];
  });
  reading.replaceChildren(rounds, legend);

  const left = scrollX + plot.left + (plot.width * at) / 100;
  const top = `${scrollY + plot.top}px`;
  const beside = at < 50 ? left + 10 : left - 10 - reading.offsetWidth;
  Object.assign(cursor.style, { top, left: `${left}px`, height: `${plot.height}px` });
  Object.assign(reading.style, { top, left: `${Math.max(0, beside)}px` });
}

document.addEventListener("pointermove", read);
document.addEventListener("pointerdown", read);
if ("live" in document.body.dataset) {
  // A tab that comes back into view does not sit out its long wait.
  document.addEventListener("visibilitychange", () => document.hidden || asking.abort());
  follow();
}
