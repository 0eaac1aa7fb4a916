// The drawer: the answer of `gpufleet why`, and the node's GPUs.

import { byId, el, fill, mark, partOf, since, words } from "./dom.js";
import { nodes } from "./map.js";
import { call } from "./server.js";
import { badge } from "./work.js";

const dialog = byId("why");
let question = null;

export async function askWhy(subject, namespace = "default") {
  const asked = (question = { subject, namespace });
  byId("why-title").textContent = subject;
  fill(byId("answer"), el("p.quiet", {}, "Asking why…"));
  if (!dialog.open) dialog.showModal();
  showGpus();
  const answer = await call("why", asked).then((response) => response.json()).catch((error) => ({ error: error.message }));
  if (asked === question) fill(byId("answer"), answer.error ? el("p", {}, `No answer: ${answer.error}`) : explained(answer));
}

const part = (title, content) => content.length > 0 && el("section", {}, el("h3", {}, title), content);

function explained({ verdict, summary, chain, blocker, since: began, next, fixes, also, gaps }) {
  const links = chain.map((link) =>
    el("li", {},
      el("span.heading", {}, el("b.grow", {}, link.subject), el("span.quiet", {}, since(link.since))),
      el("p", {}, link.says),
      link.evidence.map((line) => el("pre", {}, line))));
  const lines = (texts) => texts.map((text) => el("p", {}, text));
  return [
    el("div.verdict", {}, badge(verdict), el("p", {}, summary)),
    blocker && el("p.quiet", {}, `Blocked by ${blocker}`, began && [" for ", since(began)]),
    part("Chain", links.length ? [el("ol.chain", {}, links)] : []),
    part("Next", lines(next ? [next] : [])),
    part("What you can do", fixes.map(fix)),
    part("Also", lines(also)),
    part("Could not be read", lines(gaps.map((gap) => `${gap.source}: ${gap.message}`))),
  ];
}

function fix({ does, command }) {
  const copy = el("button.plain", {}, "Copy");
  copy.addEventListener("click", () => navigator.clipboard.writeText(command).then(() => (copy.textContent = "Copied")));
  return el("div.fix", {}, el("p", {}, does), el("div.heading", {}, el("pre.grow", {}, command), copy));
}

export function showGpus() {
  if (!dialog.open) return;
  const [kind, name] = question.subject.split("/");
  const node = kind !== "pod" && nodes.get(name);
  const rows = (node ? node.gpus : []).map((gpu, index) =>
    el("div.gpu", {},
      mark(partOf(gpu)),
      el("button.link", { "data-subject": `gpu/${name}/${gpu.pci}`, title: gpu.uuid }, `GPU ${index}`),
      el("span.quiet", {}, gpu.pci),
      el("span.links", {}, words(gpu.state), gpu.reason && el("span.quiet", {}, gpu.reason), gpu.pods.map(pod))));
  fill(byId("gpus"), part(`GPUs of ${name}`, rows));
}

function pod(user) {
  // A claim with no pod yet is named as "claim NAMESPACE/NAME".
  if (user.includes(" ")) return el("span.quiet", {}, user);
  const [namespace, name] = user.split("/");
  return el("button.link", { "data-subject": `pod/${name}`, "data-namespace": namespace }, user);
}

byId("again").addEventListener("click", () => askWhy(question.subject, question.namespace));
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
