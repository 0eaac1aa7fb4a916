// What all parts of the page share. Text enters the page only through `el`, and so stays text.

export const byId = (id) => document.getElementById(id);

// `el("span.badge", {title}, "text", child)`. Attributes and children that are false or empty are left out.
export function el(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}

// Gives an element new content. Elements that are still wanted stay, and with them focus, selection and scrolling.
export function fill(parent, ...children) {
  keepingFocus(parent, () => updateChildren(parent, children.flat().filter(Boolean)));
}

// Makes `element` look like `wanted`, in place.
export function update(element, wanted) {
  if (!(wanted instanceof Element)) {
    if (element.data !== wanted.data) element.data = wanted.data;
    return;
  }
  for (const name of new Set([...element.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    // keys.js moves the tabindex, and the page's policy lets a script set styles only through `style`.
    if (name === "tabindex" || value === element.getAttribute(name)) continue;
    if (name === "style") element.style.cssText = value ?? "";
    else if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  updateChildren(element, [...wanted.childNodes]);
}

const keyOf = ({ dataset }) => dataset?.key ?? dataset?.subject ?? dataset?.node ?? dataset?.copy ?? "";
const identity = (child) => `${child.nodeName} ${keyOf(child)}`;

function updateChildren(parent, wanted) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const children = wanted.map((child) => {
    const existing = unused.get(identity(child))?.shift();
    if (existing) update(existing, child);
    return existing ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// Returns a function that gives the focus back to `element` or, if that has gone, to what is nearest to it.
export function rememberPlace(element) {
  const area = element.closest(".panel, dialog, body");
  const buttons = () => [...area.querySelectorAll("button")];
  const [index, node] = [buttons().indexOf(element), element.closest("[data-node]")?.dataset.node];
  return () => {
    const left = buttons();
    const same = element.isConnected ? element : left.find((each) => keyOf(element) && keyOf(each) === keyOf(element));
    const ofNode = left.find((each) => each.dataset.subject === `node/${node}`);
    const nearest = same ?? ofNode ?? left[Math.min(index, left.length - 1)] ?? area;
    (nearest.checkVisibility() ? nearest : byId("search")).focus({ preventScroll: true });
  };
}

export function keepingFocus(parent, change) {
  const focused = document.activeElement;
  const restore = parent.contains(focused) && rememberPlace(focused);
  change();
  if (restore && document.activeElement !== focused) restore();
}

export const PARTS = { free: "Free", inUse: "In use", fenced: "Fenced", held: "Held", unknown: "Unknown" };

const PART_OF_STATE = { Free: "free", InUse: "inUse", Fenced: "fenced", NotReady: "fenced", Held: "held" };
// Of a vendor's allocator's GPUs only the number in use is known, so a healthy one has a mark of its own.
export const partOf = (gpu) =>
  PART_OF_STATE[gpu.state] ?? (gpu.state === "External" && gpu.health === "Healthy" ? "external" : "unknown");

export const mark = (part) => el(`span.mark.${part}`, { "aria-hidden": "true" });

export const number = (value) => value.toLocaleString("en");

export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

// NeedsApproval reads "Needs approval".
export const words = (name) => name.replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (letter) => ` ${letter.toLowerCase()}`);

const TONES = {
  Enforce: "good", Current: "good", Succeeded: "good", Recovered: "good", Fine: "good",
  Moving: "busy", Running: "busy", Repairing: "busy", Draining: "busy", Verifying: "busy",
  NeedsApproval: "warn", Paused: "warn", Frozen: "warn", NotPermitted: "warn", Incomplete: "warn", Waiting: "warn",
  CouldNotRun: "warn", Idle: "warn", Degraded: "warn",
  Open: "good", Finishing: "busy", Checkpointing: "busy", Evicting: "busy", Blocks: "bad", NeverOpens: "bad",
  NeedsInspection: "bad", Quarantined: "bad", Listed: "bad",
  NeedsReplacement: "bad", Halted: "bad", Failed: "bad", Overdue: "bad", BreakerTripped: "bad", Blocked: "bad",
};

export const badge = (phase, title) => el(`span.badge.${TONES[phase] ?? ""}`, { title }, words(phase));

export const sentence = (clause) => clause.charAt(0).toUpperCase() + clause.slice(1);

// A line breaks between a command's words, and not after the hyphens of a flag.
const unbroken = (command) => command.split(/( )/).map((word) => (word === " " ? word : el("span.word", {}, word)));

// A command to copy, with what it does.
export const fix = ({ does, command }) =>
  el("div.fix", {},
    el("p", {}, sentence(does)),
    el("div.heading", {}, el("pre.grow", {}, unbroken(command)), el("button.plain", { "data-copy": command }, "Copy")));
