// The fleet map: a card for each node or, when many are shown, a tile.

import { byId, counted, el, fill, findSubject, mark, number, partOf, PARTS, words } from "./dom.js";
import { arrowKeys } from "./keys.js";

const MOST_CARDS = 60;
const TROUBLES = ["fenced", "held", "unknown"];
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

export const nodes = new Map();
const wanted = new Set();
const map = byId("map");
const search = byId("search");
let sorted = [];
let layout = "";

const filters = Object.entries(PARTS).map(([part, name]) => {
  const count = el("span.count");
  const button = el("button.filter", { "aria-pressed": "false" }, mark(part), name, count);
  button.addEventListener("click", () => {
    if (!wanted.delete(part)) wanted.add(part);
    button.setAttribute("aria-pressed", wanted.has(part));
    draw();
  });
  byId("filters").append(button);
  return { part, count };
});

export function updateMap(changed, gone) {
  for (const name of gone) nodes.delete(name);
  for (const node of changed) {
    node.parts = node.gpus.map(partOf);
    const facts = node.gpus.flatMap((gpu) => [gpu.model, gpu.uuid, gpu.reason, ...gpu.pods]);
    node.text = [node.name, node.zone, ...new Set(facts)].join(" ").toLowerCase();
    nodes.set(node.name, node);
  }
  sorted = [...nodes.values()].sort((a, b) => inOrder(a.zone, b.zone) || inOrder(a.name, b.name));
  draw(changed);
}

function draw(changed = []) {
  const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = sorted.filter((node) => terms.every((term) => node.text.includes(term)));
  const shown = wanted.size ? found.filter((node) => [...wanted].some((part) => node.account[part])) : found;
  for (const { part, count } of filters) count.textContent = number(found.filter((n) => n.account[part]).length);
  byId("shown").textContent = (shown.length < nodes.size ? `${number(shown.length)} of ` : "") + number(nodes.size);

  const paint = shown.length > MOST_CARDS ? tile : card;
  const focused = map.contains(document.activeElement) && document.activeElement.dataset.subject;
  const next = JSON.stringify(shown.map((node) => [node.zone, node.name]));
  if (next === layout) {
    const elements = new Map([...map.querySelectorAll("[data-node]")].map((each) => [each.dataset.node, each]));
    for (const node of changed) elements.get(node.name)?.replaceWith(paint(node));
  } else {
    layout = next;
    fill(map, zones(shown, paint));
  }
  if (focused) findSubject(map, focused)?.focus({ preventScroll: true });
  keys.keepOneStop();
  byId("hint").textContent = hint(shown, paint);
}

function hint(shown, paint) {
  if (!shown.length) return nodes.size ? "No node matches." : "No node has reported a GPU.";
  if (paint === card) return "Click a node or a GPU to ask why. Arrow keys move.";
  return `A tile is a node: filled as far as it is in use, or marked as its worst GPU. Narrow to ${MOST_CARDS} to see GPUs.`;
}

function zones(shown, paint) {
  const groups = new Map();
  for (const node of shown) (groups.get(node.zone) ?? groups.set(node.zone, []).get(node.zone)).push(node);
  return [...groups].map(([zone, members]) =>
    el("section.zone", {},
      (zone || groups.size > 1) && el("h3", {}, zone || "No zone", el("span.quiet", {}, counted(members.length, "node"))),
      el(paint === tile ? "div.tiles" : "div.cards", {}, members.map(paint))));
}

function summary(node) {
  const parts = Object.keys(PARTS).filter((part) => node.account[part]);
  return parts.map((part) => `${node.account[part]} ${PARTS[part].toLowerCase()}`).join(", ");
}

const stop = (subject, title) => ({ "data-subject": subject, title, "aria-label": title, tabindex: "-1" });

function tile(node) {
  const used = node.account.inUse / node.account.total;
  const trouble = TROUBLES.find((each) => node.parts.includes(each) || node.account[each]);
  const part = trouble ?? (used === 1 ? "inUse" : used ? "partly" : "free");
  const attributes = stop(`node/${node.name}`, `${node.name}: ${summary(node)}`);
  return el(`button.mark.${part}`, { ...attributes, "data-node": node.name, "--used": `${used * 100}%` });
}

function card(node) {
  const chips = node.gpus.map((gpu, index) => {
    const title = [`GPU ${index} of ${node.name}`, words(gpu.state), gpu.reason, ...gpu.pods].filter(Boolean).join(", ");
    return el(`button.mark.${node.parts[index]}`, stop(`gpu/${node.name}/${gpu.pci}`, title));
  });
  const worst = TROUBLES.map((part) => node.gpus[node.parts.indexOf(part)]).find(Boolean);
  const models = [...new Set(node.gpus.map((gpu) => gpu.model).filter(Boolean))].join(", ");
  const line = worst?.reason.replace(/^by /, "held by ") || summary(node);
  return el("article.card", { "data-node": node.name },
    el("div.heading", {},
      el("button.name", stop(`node/${node.name}`, node.name), node.name),
      node.allocator !== "gpufleet" && node.allocator && el("span.badge", {}, node.allocator)),
    el("p.quiet", { title: models }, models || "Unknown model"),
    el("div.chips", {}, chips),
    el(worst ? "p" : "p.quiet", { title: line }, line));
}

const keys = arrowKeys(map);
search.addEventListener("input", () => draw());
search.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  map.querySelector("button")?.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || byId("why").open) return;
  event.preventDefault();
  search.focus();
  search.select();
});
