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

// Replaces an element's content, and keeps the reader's place in it.
export function fill(parent, ...children) {
  const subject = parent.contains(document.activeElement) && document.activeElement.dataset.subject;
  const scrolled = parent.querySelector(".list")?.scrollTop;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (scrolled) parent.querySelector(".list")?.scrollTo(0, scrolled);
  if (subject) findSubject(parent, subject)?.focus({ preventScroll: true });
}

export const findSubject = (parent, subject) => parent.querySelector(`[data-subject="${CSS.escape(subject)}"]`);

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

export function age(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find((each) => seconds >= 2 * each[1]) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// An age that `tick` keeps current.
export const since = (time) => time && el("time", { datetime: time, title: time }, age(time));

export function tick() {
  for (const each of document.querySelectorAll("time")) each.textContent = age(each.dateTime);
}
