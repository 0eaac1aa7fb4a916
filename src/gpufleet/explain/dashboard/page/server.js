// Calls to `gpufleet dashboard`.

export class Refused extends Error {}

// A sign-in proxy takes the place of the key, and may need the Authorization header for itself.
export const behindProxy = document.documentElement.dataset.access === "proxy";

// A call that brings no byte for this long is given up, as a tunnel can die without closing its connections.
const DEAD_MS = 30000;

// The key leaves the address bar, where a screenshot would show it. Once it has been accepted it is stored for this
// origin, which includes the port, so that a copied address opens in another tab.
let keyFromLink = location.hash.slice(1);
if (keyFromLink) history.replaceState(null, "", location.pathname + location.search);
addEventListener("hashchange", () => location.reload());

async function call(name, query, signal) {
  const key = !behindProxy && (keyFromLink || localStorage.getItem("key"));
  // A client that accepts JSON gets 401 from oauth2-proxy. Other proxies redirect it to their sign-in page.
  const headers = { Accept: "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`api/${name}?${new URLSearchParams(query)}`, { headers, signal, redirect: "manual" });
  keyFromLink = "";
  if ([401, 403].includes(response.status) || response.type === "opaqueredirect") throw new Refused("access is refused");
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  if (key) localStorage.setItem("key", key);
  return response;
}

export const why = async (subject) => (await call("why", { subject }, AbortSignal.timeout(2 * DEAD_MS))).json();

// One JSON value a line.
export async function* frames() {
  const connection = new AbortController();
  const watchdog = () => setTimeout(() => connection.abort(), DEAD_MS);
  let timer = watchdog();
  try {
    const response = await call("frames", {}, connection.signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partial = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      clearTimeout(timer);
      timer = watchdog();
      const lines = chunk.value.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop();
      for (const line of lines) yield JSON.parse(line);
    }
  } finally {
    clearTimeout(timer);
    connection.abort();
  }
}
