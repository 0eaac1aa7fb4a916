// The page's copy of the fleet, which frames keep current.

export const nodes = new Map();
// The rows of the lists.
export const entries = new Map();
export const overview = { rollouts: [], windows: [], unread: [], notes: {} };
let entriesByNode = new Map();

// What a pod has of a GPU, in brackets. Empty if it has the whole GPU.
export function amountOf(gpu, pod) {
  const own = (gpu.shares ?? []).filter((share) => share.pods.includes(pod) || pod === `claim ${share.claim}`);
  return own.length ? ` (${own.map((share) => share.amount).join(" and ")})` : "";
}

export const entriesOn = (name) => entriesByNode.get(name) ?? [];

// Returns the names of the nodes that the frame touched, and whether it touched the lists.
export function takeFrame(frame, first) {
  const touched = new Set(Object.keys(frame.nodes));
  if (first) {
    nodes.clear();
    entries.clear();
  }
  for (const [name, node] of Object.entries(frame.nodes)) {
    if (node) nodes.set(name, node);
    else nodes.delete(name);
  }
  const changedEntries = Object.entries(frame.entries);
  for (const [key, entry] of changedEntries) {
    const node = (entry ?? entries.get(key)).node;
    if (node) touched.add(node);
    if (entry) entries.set(key, entry);
    else entries.delete(key);
  }
  const listsChanged = first || changedEntries.length > 0;
  if (listsChanged) entriesByNode = Map.groupBy(entries.values(), (entry) => entry.node);
  Object.assign(overview, frame.overview);
  return { nodes: touched, work: listsChanged || Boolean(frame.overview), overview: Boolean(frame.overview) };
}
