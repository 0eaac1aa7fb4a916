// Calls to `gpufleet dashboard`.

export class KeyRefused extends Error {}

// The key leaves the address bar, where a screenshot would show it, and lasts for this tab.
if (location.hash) {
  sessionStorage.setItem("key", location.hash.slice(1));
  history.replaceState(null, "", "/");
}
addEventListener("hashchange", () => location.reload());

export async function call(name, query = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key")}` };
  const response = await fetch(`/api/${name}?${new URLSearchParams(query)}`, { headers });
  if (response.status === 401) throw new KeyRefused("the key is not this run's");
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response;
}

// One JSON value a line.
export async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  try {
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = chunk.value.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop();
      for (const line of lines) yield JSON.parse(line);
    }
  } finally {
    await reader.cancel();
  }
}
