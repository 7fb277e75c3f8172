// Follows a session's events. A browser opens only six connections to a server, so just the tab
// that was used last holds a stream. The others ask for the same messages every second.

import { pause, request } from "./api.js";

const SILENCE = 40_000; // the server speaks every 15 s
const POLL = 1000;
const HIDDEN_POLL = 5000;

const tabs = new BroadcastChannel("redea-stream");
const turn = new EventTarget();
let holdsStream = false;

function takeStream() {
  if (holdsStream) return;
  holdsStream = true;
  tabs.postMessage("taken");
}

tabs.addEventListener("message", () => {
  holdsStream = false;
  turn.dispatchEvent(new Event("lost"));
});
for (const use of ["focus", "pointerdown", "keydown"]) addEventListener(use, takeStream);
takeStream();

async function* messages(response, heard) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    heard();
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const fields = block
        .split("\n")
        .map((line) => [line.split(":", 1)[0], line.slice(line.indexOf(":") + 2)]);
      yield Object.fromEntries(fields);
    }
  }
}

/** The messages of one connection, which is dropped if the server falls silent. */
async function* connection(path, last, signal, isStream) {
  const own = new AbortController();
  const stop = () => own.abort();
  let timer;
  function heard() {
    clearTimeout(timer);
    timer = setTimeout(stop, SILENCE);
  }
  signal.addEventListener("abort", stop, { signal: own.signal });
  if (isStream) turn.addEventListener("lost", stop, { signal: own.signal });
  try {
    heard();
    const options = { signal: own.signal, headers: last ? { "Last-Event-ID": last } : {} };
    const response = await request(isStream ? path : `${path}?once=true`, options);
    yield { event: "opened", data: "null" };
    yield* messages(response, heard);
  } finally {
    clearTimeout(timer);
    stop();
  }
}

/** Calls `on[name]` for each message until `signal` aborts, and goes on wherever it breaks off. */
export async function follow(path, signal, on) {
  let last;
  let failures = 0;
  while (!signal.aborted) {
    const isStream = holdsStream;
    let isBroken = isStream;
    try {
      for await (const { id, event, data } of connection(path, last, signal, isStream)) {
        if (signal.aborted) return;
        [last, failures] = [id ?? last, 0];
        if (data) on[event]?.(JSON.parse(data));
      }
    } catch (error) {
      if (error.transient === false) return on.refused(error.message);
      isBroken = true;
    }
    if (signal.aborted || isStream !== holdsStream) continue;
    if (isBroken) on.broken();
    const poll = document.hidden ? HIDDEN_POLL : POLL;
    await pause(isBroken ? Math.min(250 * 2 ** failures++, 3000) : poll);
  }
}
