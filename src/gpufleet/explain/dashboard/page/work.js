// The lists. What needs a person comes first in each.

import { badge, byId, counted, el, fill, number, sentence } from "./dom.js";
import { entries, overview } from "./fleet.js";
import { findsEntry, hasAll, searchTerms } from "./search.js";
import { clockTime, exactDuration, since, until } from "./time.js";

const MOST_ROWS = 100;
const MOST_WAVES = 24;
const MOST_FAILURES = 8;
const PANELS = {
  idle: { title: "Allocated and idle", none: "No pod's GPU is known to have been idle for 10 minutes." },
  degraded: { title: "Degraded hardware", none: "No GPU, link or server is degraded." },
  jobs: { title: "Jobs in a rollout's way", none: "No rollout is about to interrupt a job." },
  windows: { title: "Maintenance windows", none: "None is set, so maintenance may start at any time." },
  failing: { title: "Keeps failing", none: "" },
  repairs: { title: "Repairs", none: "No GPU is under repair." },
  checks: { title: "Checks", none: "No GPU is being tested." },
  rollouts: { title: "Rollouts", none: "No stack or firmware update." },
  holds: { title: "Holds", none: "No node is held." },
  pending: { title: "Pending pods", none: "No pod waits for a GPU." },
};

const rank = (row) => (row.urgent ? 0 : row.ended ? 2 : 1);
// The longest wait is first, and so is the latest outcome.
const inOrder = (a, b) =>
  rank(a) - rank(b) || (a.order ?? 0) - (b.order ?? 0) ||
  (Date.parse(a.since) - Date.parse(b.since)) * (a.ended ? -1 : 1) || a.name.localeCompare(b.name);

export function showWork() {
  const terms = searchTerms();
  const lists = Map.groupBy(entries.values(), (row) => row.panel);
  for (const id of ["idle", "degraded", "jobs", "failing", "repairs", "checks", "holds", "pending"]) {
    const all = lists.get(id) ?? [];
    panel(id, all, all.filter((row) => findsEntry(terms, row)).sort(inOrder), entry);
  }
  byId("failing").hidden = !lists.has("failing");
  const rollouts = overview.rollouts.map((row) => ({ ...row, urgent: row.failed > 0 || row.phase === "Halted" }));
  const found = rollouts.filter((row) => hasAll(terms, row.name, row.kind, row.phase, row.message, row.failedNodes));
  panel("rollouts", rollouts, found.sort((a, b) => rank(a) - rank(b)), rollout);
  const windows = overview.windows.map((row) => ({ ...row, urgent: Boolean(row.problem) }));
  panel("windows", windows, windows.filter((row) => hasAll(terms, "window", scopeOf(row.spec))), maintenanceWindow);
}

function panel(id, all, found, paint) {
  const [section, { title, none }] = [byId(id), PANELS[id]];
  const [open, openFound] = [all, found].map((rows) => rows.filter((row) => !row.ended).length);
  const count = (openFound < open ? `${number(openFound)} of ` : "") + number(open);
  const more = found.length - MOST_ROWS;
  const [unread, note] = [overview.unread.includes(id), overview.notes[id]];
  const empty = all.length ? "Nothing matches." : unread ? !note && "Cannot be read." : none;
  section.classList.toggle("urgent", found.some((row) => row.urgent));
  section.classList.toggle("empty", !found.length);
  fill(section,
    el("h2", {}, title, open > 0 && el("span.count", {}, count)),
    found.length
      ? el("div.list", {},
        found.slice(0, MOST_ROWS).map(paint),
        more > 0 && el("p.quiet", {}, `and ${number(more)} more, which a search finds`))
      : empty && el("p.quiet", {}, empty),
    note && el("p.quiet.note", {}, sentence(note)));
}

function entry(row) {
  return el("button.entry", { "data-subject": row.subject, "data-key": row.name },
    el("span.heading", {},
      el("span.grow", {}, el("b", {}, row.title), " ", el("small.quiet", {}, row.detail)), badge(row.phase)),
    el("span.heading.quiet", {},
      el("span.message", { title: row.message }, row.message),
      el("span.when", {}, since(row.since), row.ended && " ago")),
    row.note && el("span.quiet.message", { title: row.note }, row.note));
}

function scopeOf({ priorities = [], nodeSelector = {} }) {
  const labels = Object.entries(nodeSelector).map((pair) => pair.join("=")).join(", ");
  return `${priorities.join(", ") || "All"} holds on ${labels ? `nodes with ${labels}` : "all nodes"}`;
}

function maintenanceWindow({ field, spec, start, end, open, problem }) {
  const title = problem ? field : !open ? clockTime(start) : end ? `Until ${clockTime(end)}` : "Open now";
  const when = open ? end && ["closes in ", until(end)] : !problem && ["opens in ", until(start)];
  const schedule = `${spec.schedule} in ${spec.timeZone ?? "UTC"}, for ${exactDuration(spec.durationSeconds)}`;
  return el("div.entry", { "data-key": field },
    el("span.heading", {}, el("b.grow", {}, title), badge(problem ? "NeverOpens" : open ? "Open" : "Closed")),
    el("span.heading.quiet", {}, el("span", {}, scopeOf(spec)), when && el("span.when", {}, when)),
    el("span.quiet", {}, problem || schedule));
}

// Of very many waves, those far from the one in hand are drawn as one.
function merged(waves) {
  if (waves.length <= MOST_WAVES) return waves;
  const open = waves.findIndex((wave) => wave.ended < wave.nodes);
  const at = open < 0 ? waves.length - 1 : open;
  const sum = (some, field) => some.reduce((total, wave) => total + wave[field], 0);
  return [waves.slice(0, at), [waves[at]], waves.slice(at + 1)].filter((some) => some.length).map((some) => ({
    number: some.length > 1 ? `${some[0].number} to ${some.at(-1).number}` : some[0].number,
    nodes: sum(some, "nodes"), ended: sum(some, "ended"), working: sum(some, "working"),
  }));
}

function wave({ number: position, nodes, ended, working }) {
  const name = position === 0 ? "Canary" : `Wave ${position}`;
  const title = `${name}: ${ended} of ${counted(nodes, "node")} ended, ${working} at work`;
  return el("span.wave", { title, role: "img", "aria-label": title, "--size": nodes },
    el("span.ended", { "--share": ended / nodes }), el("span.working", { "--share": working / nodes }));
}

function rollout(each) {
  const failures = each.failedNodes.slice(0, MOST_FAILURES);
  const progress = `${number(each.done)} of ${counted(each.nodes, "node")} done`;
  return el("div.entry", { "data-key": `${each.kind}/${each.name}` },
    el("span.heading", {},
      el("span.grow", {}, el("b", {}, each.name), " ", el("small.quiet", {}, each.kind)), badge(each.phase)),
    !each.finished && el("span.waves", {}, merged(each.waves).map(wave)),
    el("span.quiet", {}, progress, each.failed > 0 && `, ${number(each.failed)} failed`),
    !each.finished && el("span.quiet.message", { title: each.message }, each.message),
    failures.length > 0 && el("span.links", {}, "Failed:",
      failures.map((node) => el("button.link", { "data-subject": `node/${node}` }, node))));
}
