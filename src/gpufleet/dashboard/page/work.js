// The policy, the repair queue, rollouts and holds.

import { byId, counted, el, fill, number, since, words } from "./dom.js";

const MOST_WAVES = 24;
const MOST_FAILURES = 8;
const TONES = {
  Enforce: "good", Current: "good", Succeeded: "good",
  Moving: "busy", Running: "busy", Repairing: "busy", Draining: "busy", Verifying: "busy",
  NeedsApproval: "warn", Paused: "warn", Frozen: "warn", NotPermitted: "warn", Incomplete: "warn", Waiting: "warn",
  NeedsReplacement: "bad", Halted: "bad", Failed: "bad", Overdue: "bad", BreakerTripped: "bad", Blocked: "bad",
  Fine: "good",
};

export const badge = (phase, title) => el(`span.badge.${TONES[phase] ?? ""}`, { title }, words(phase));

export function showWork({ policy, repairs, holds, rollouts }) {
  const [mode, meaning] = policy ?? [];
  fill(byId("policy"), mode && [badge(mode, meaning), mode !== "Enforce" && el("span.quiet", {}, meaning)]);
  panel("repairs", "Repair queue", repairs?.total, repairs?.first.map(entry), "No GPU is under repair.");
  panel("rollouts", "Rollouts", rollouts?.length, rollouts?.map(rollout), "No stack or firmware update.");
  panel("holds", "Holds", holds?.total, holds?.first.map(entry), "No node is held.");
}

function panel(id, title, total, rows, none) {
  const more = rows && total > rows.length && el("p.quiet", {}, `and ${number(total - rows.length)} more`);
  fill(byId(id),
    el("h2", {}, title, total > 0 && el("span.count", {}, number(total))),
    total ? el("div.list", {}, rows, more) : el("p.quiet", {}, rows ? none : "Cannot be read."));
}

function entry(each) {
  return el("button.entry", { "data-subject": each.subject },
    el("span.heading", {}, el("b", {}, each.node), el("span.quiet.grow", {}, each.detail), badge(each.phase)),
    el("span.heading.quiet", {}, el("span.message", { title: each.message }, each.message), since(each.since)));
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
  return el("div.entry", {},
    el("span.heading", {}, el("b", {}, each.name), el("span.quiet.grow", {}, each.kind), badge(each.phase)),
    !each.finished && el("span.waves", {}, merged(each.waves).map(wave)),
    el("span.quiet", {}, progress, each.failed > 0 && `, ${number(each.failed)} failed`),
    !each.finished && el("span.quiet.message", { title: each.message }, each.message),
    failures.length > 0 && el("span.links", {}, "Failed:",
      failures.map((node) => el("button.link", { "data-subject": `node/${node}` }, node))));
}
