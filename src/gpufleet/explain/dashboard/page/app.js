// Follows the server's frames, and hands each part of the page its share.

import { showCapacity } from "./capacity.js";
import { takeFrame } from "./fleet.js";
import { showConnection, showOverview } from "./header.js";
import { showMap } from "./map.js";
import { showSearch } from "./search.js";
import { behindProxy, frames, Refused } from "./server.js";
import { setServerTime, tick } from "./time.js";
import { go, onViewChange } from "./view.js";
import { followChanges, showWhy } from "./why.js";
import { showWork } from "./work.js";

const RETRY_MS = 2000;

// Returns true if the server has asked for a new connection.
async function follow() {
  let first = true;
  for await (const frame of frames()) {
    setServerTime(frame.now);
    document.querySelector("main").hidden = false;
    const changes = takeFrame(frame, first);
    if (frame.overview) showOverview(frame.overview);
    showCapacity(frame.capacity);
    if (first || changes.nodes.size) showMap(changes.nodes);
    if (changes.work) showWork();
    followChanges(changes);
    showConnection({ frame });
    if (frame.last) return true;
    first = false;
  }
}

onViewChange((previous, view) => {
  if (view.q !== previous.q || view.show !== previous.show) {
    showSearch();
    showMap();
    showWork();
  }
  if (view.why !== previous.why) showWhy();
});

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.subject) go({ why: button.dataset.subject });
  if (button?.dataset.copy) {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.textContent = "Copied";
  }
});
setInterval(tick, 1000);

for (;;) {
  let lost = "Offline";
  try {
    if (await follow()) continue;
  } catch (error) {
    if (error instanceof Refused) lost = behindProxy ? "Signed out" : "Locked";
    else console.warn(error);
  }
  showConnection({ lost });
  await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
}
