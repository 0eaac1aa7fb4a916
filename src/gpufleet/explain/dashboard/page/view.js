// What the reader has chosen: the search `q`, the filters `show` and the drawer's subject `why`. It is kept in the
// address, so that Reload, Back and a copied address all work.

const NOTHING = { q: "", show: "", why: "" };

export const view = { ...NOTHING };
let listener = () => {};

function readAddress() {
  const [previous, query] = [{ ...view }, new URLSearchParams(location.search)];
  for (const name of Object.keys(NOTHING)) view[name] = query.get(name) ?? "";
  listener(previous, view);
}

// Calls `onChange(previous, view)` now, and after each change.
export function onViewChange(onChange) {
  listener = onChange;
  readAddress();
}

// With `replace`, the change is no step of its own for Back.
export function go(changes, { replace = false } = {}) {
  if (Object.entries(changes).every(([name, value]) => view[name] === value)) return;
  const query = new URLSearchParams(Object.entries({ ...view, ...changes }).filter(([, value]) => value));
  const readable = String(query).replace(/%2F|%3A|%2C/g, decodeURIComponent);
  history[replace ? "replaceState" : "pushState"](null, "", location.pathname + (readable && `?${readable}`));
  readAddress();
}

addEventListener("popstate", readAddress);
