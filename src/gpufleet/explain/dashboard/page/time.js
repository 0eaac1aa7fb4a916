// Ages. They go by the server's clock, as a browser behind a tunnel may have another.

import { el } from "./dom.js";

// A source that was read this recently is shown as live.
const LIVE_MS = 3000;
let serverAhead = 0;

export function setServerTime(time) {
  serverAhead = Date.parse(time) - Date.now();
}

export const millisecondsSince = (time) => Date.now() + serverAhead - Date.parse(time);

function age(time, mayBeLive) {
  if (mayBeLive && millisecondsSince(time) < LIVE_MS) return "live";
  return duration(millisecondsSince(time) / 1000);
}

function duration(exact) {
  const seconds = Math.max(0, exact);
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find((each) => seconds >= 2 * each[1]) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

// For a length that someone has set, which must not be rounded.
export function exactDuration(seconds) {
  const parts = { h: Math.floor(seconds / 3600), min: Math.floor(seconds / 60) % 60, s: seconds % 60 };
  return Object.entries(parts).flatMap(([unit, count]) => (count ? [count, unit] : [])).join(" ");
}

// An age that `tick` keeps current.
export const since = (time, mayBeLive = false) =>
  time && el("time", { datetime: time, title: time, "data-may-be-live": mayBeLive }, age(time, mayBeLive));

// The time that is left, which `tick` also keeps current.
const left = (time) => duration(-millisecondsSince(time) / 1000);
export const until = (time) => el("time", { datetime: time, title: time, "data-ahead": true }, left(time));

// In the reader's time zone, which it names.
export const clockTime = (time) =>
  new Date(time).toLocaleString("en-GB", {
    weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
  });

// An age for a live region, where a screen reader would otherwise read out each second.
export const quietlySince = (time) => el("span", { "aria-live": "off" }, since(time));

export function tick() {
  for (const each of document.querySelectorAll("time")) {
    const text = each.dataset.ahead ? left(each.dateTime) : age(each.dateTime, each.dataset.mayBeLive);
    if (each.textContent !== text) each.textContent = text;
  }
}
