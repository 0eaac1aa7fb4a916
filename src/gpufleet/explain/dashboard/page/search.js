// The search box, and what a search finds.

import { byId, words } from "./dom.js";
import { entriesOn } from "./fleet.js";
import { go, view } from "./view.js";

const box = byId("search");
let typing = false;

// Names may be pasted as kubectl prints them, and PCI addresses as nvidia-smi or the kernel does.
export const searchTerms = () =>
  view.q.toLowerCase().split(/\s+/)
    .map((term) => term.replace(/^(pods?\/|nodes?\/|(node)?holds?\/|pci:|0000(?=[0-9a-f]{4}:))/, ""))
    .filter(Boolean);

const textOf = (...facts) => facts.flat(2).filter(Boolean).join(" ").toLowerCase();

export function hasAll(terms, ...facts) {
  const text = terms.length ? textOf(...facts) : "";
  return terms.every((term) => text.includes(term));
}

const factsOfEntry = (entry) => [entry.name, entry.detail, entry.message, entry.note, entry.phase, words(entry.phase)];

const concerns = (entry, gpu) =>
  !entry.ended && (!entry.gpus || [gpu.pci, gpu.uuid].some((id) => entry.gpus.includes(id)));

const factsOfGpu = (node, gpu) => [
  gpu.model, gpu.uuid, gpu.pci, gpu.state, gpu.reason, ...gpu.pods,
  ...gpu.incidents.map((incident) => `${incident.source} ${incident.code}`),
  ...entriesOn(node.name).filter((entry) => concerns(entry, gpu)).flatMap(factsOfEntry),
];

export const findsEntry = (terms, entry) => hasAll(terms, entry.title, entry.gpus, factsOfEntry(entry));

// Returns null if the node is not found. Otherwise, returns the GPUs and the vendor's pods that are to be marked.
export function findInNode(terms, node) {
  const rest = terms.filter((term) => !hasAll([term], node.name, node.zone, node.allocator));
  if (!rest.length) return { gpus: [], pods: [] };
  const facts = node.gpus.map((gpu) => factsOfGpu(node, gpu));
  if (!hasAll(rest, facts, node.pods)) return null;
  return {
    gpus: node.gpus.filter((_, index) => hasAll(rest, facts[index])),
    pods: node.pods.filter((pod) => hasAll(rest, pod)),
  };
}

export function showSearch() {
  if (box.value !== view.q) box.value = view.q;
  document.body.classList.toggle("searching", searchTerms().length > 0);
}

// All that is typed in one go is one step for Back.
box.addEventListener("input", () => {
  go({ q: box.value }, { replace: typing });
  typing = true;
});
box.addEventListener("blur", () => (typing = false));
addEventListener("popstate", () => (typing = false));
box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  const results = ["#map button.found", "#map button", "button.entry"].map((each) => document.querySelector(each));
  results.find(Boolean)?.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === box || byId("why").open) return;
  event.preventDefault();
  box.focus();
  box.select();
});
