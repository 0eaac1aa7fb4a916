// The top of the page: the cluster, the mode, the circuit breaker, and whether the page is current.

import { badge, byId, el, fill, fix, sentence } from "./dom.js";
import { millisecondsSince, quietlySince } from "./time.js";

// Frames come once a second, so a longer silence means that the server is suspended or cut off.
const SILENT_MS = 5000;
const TITLES = {
  Partial: "Some of the fleet is missing",
  Offline: "There is no connection",
  Locked: "This page needs its key",
  "Signed out": "You are not signed in",
};
const ADVICE = {
  Offline: "gpufleet dashboard does not answer. The page keeps trying.",
  Locked: "Open the whole link that gpufleet dashboard printed. Each run has a new key.",
  "Signed out": "The sign-in proxy refuses this page's requests. Reload the page to sign in again.",
};
let lastFrame = null;
let lostAs = "";

export function showOverview({ cluster, policy, breaker }) {
  const host = new URL(cluster.server).host;
  document.title = `${breaker ? "Breaker tripped · " : ""}${cluster.context ?? host} · gpufleet`;
  fill(byId("cluster"), cluster.context && el("b", {}, cluster.context), el("span.quiet", {}, host));
  const [mode, meaning] = policy ?? [];
  const explained = mode !== "Enforce" && mode !== "BreakerTripped";
  fill(byId("policy"), mode && [badge(mode, meaning), explained && el("span.quiet", {}, meaning)]);
  fill(byId("breaker"), breaker && [
    el("div", {},
      el("h2", {}, sentence(breaker.summary)),
      el("p", {}, "It tripped ", quietlySince(breaker.since), " ago",
        breaker.chain[0].evidence.map((line) => `: ${line}`), "."),
      el("p.quiet", {}, breaker.next)),
    el("div", {}, breaker.fixes.map(fix)),
  ]);
}

// Takes a frame that has arrived, or the state (a key of ADVICE) in which the connection was lost.
export function showConnection({ frame = lastFrame, lost = "" }) {
  [lastFrame, lostAs] = [frame, lost];
  const cutOff = lost || (frame && millisecondsSince(frame.now) > SILENT_MS && "Offline");
  if (!frame && !cutOff) return;
  const outdatedSince = frame && (frame.outdatedSince ?? (cutOff && frame.now));
  const problems = cutOff ? [ADVICE[cutOff]] : frame.gaps;
  const state = cutOff || (outdatedSince ? "Stale" : problems.length ? "Partial" : "Live");
  document.body.dataset.connection = state;
  document.body.classList.toggle("outdated", Boolean(outdatedSince));
  fill(byId("connection"), el("span", {}, state));
  const notice = () => [
    el("strong", {}, outdatedSince ? ["What you see is ", quietlySince(outdatedSince), " old"] : TITLES[state]),
    el("ul", {}, problems.map((problem) => el("li", {}, problem))),
  ];
  fill(byId("gaps"), problems.length > 0 && notice());
  fill(byId("why-outdated"), outdatedSince && notice());
}

setInterval(() => showConnection({ lost: lostAs }), 1000);
// Timers are slow in a hidden tab.
document.addEventListener("visibilitychange", () => showConnection({ lost: lostAs }));
