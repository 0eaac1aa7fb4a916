// Follows the server's frames, and hands each part of the page its share.

import { showCapacity } from "./capacity.js";
import { byId, el, fill, tick } from "./dom.js";
import { nodes, updateMap } from "./map.js";
import { call, frames, KeyRefused } from "./server.js";
import { askWhy, showGpus } from "./why.js";
import { showWork } from "./work.js";

const RETRY_MS = 2000;
let shownProblems = "";

function showConnection(state, title, problems) {
  const key = JSON.stringify([state, problems]);
  if (key === shownProblems) return;
  shownProblems = key;
  document.body.dataset.connection = state;
  byId("connection").textContent = state;
  const list = el("ul", {}, problems.map((each) => el("li", {}, each)));
  fill(byId("gaps"), problems.length > 0 && [el("strong", {}, title), list]);
}

async function follow() {
  let first = true;
  for await (const frame of frames(await call("frames"))) {
    document.querySelector("main").hidden = false;
    showConnection(frame.gaps.length ? "Partial" : "Live", "Some of the fleet is missing or out of date", frame.gaps);
    showCapacity(frame.capacity);
    if (first || frame.changed.length || frame.gone.length) {
      updateMap(frame.changed, first ? [...nodes.keys()] : frame.gone);
      showGpus();
    }
    if (frame.work) showWork(frame.work);
    first = false;
  }
}

document.addEventListener("click", (event) => {
  const { subject, namespace } = event.target.closest("[data-subject]")?.dataset ?? {};
  if (subject) askWhy(subject, namespace);
});
setInterval(tick, 1000);

for (;;) {
  try {
    await follow();
  } catch (error) {
    if (error instanceof KeyRefused) {
      showConnection("Locked", "This page needs its key", ["Open the whole link that gpufleet dashboard printed."]);
      break;
    }
    console.warn(error);
  }
  showConnection("Offline", "What you see is out of date", ["gpufleet dashboard does not answer. Trying again."]);
  await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
}
