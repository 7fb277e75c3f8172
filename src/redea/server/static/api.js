// Requests to the server. Each has a deadline, so that nothing fails in silence.

import { currentToken, signOut } from "./token.js";

export const EXPIRED =
  "This link has expired or was revoked. Ask whoever gave it to you for a new one, and open that.";
const NO_ANSWER =
  "The server did not answer. Check the connection, and see whether it took effect before you try again.";
const PATIENCE = 120_000; // a merge or a large diff takes a while

export const sessionPath = (id) => `/sessions/${encodeURIComponent(id)}`;
export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

export function newId() {
  const random = crypto.getRandomValues(new Uint8Array(6));
  return [...random].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.transient = !status || status === 429 || status >= 500;
  }
}

export async function request(path, { headers, token = currentToken(), ...options }) {
  let response;
  try {
    response = await fetch(`v1${path}`, {
      ...options,
      headers: { ...headers, Authorization: `Bearer ${token}` },
    });
  } catch {
    throw new Failure("The server cannot be reached.");
  }
  if (response.ok) return response;
  if (response.status === 401) {
    if (token && token === currentToken()) signOut(EXPIRED);
    throw new Failure(EXPIRED, 401);
  }
  const problem = await response
    .json()
    .catch(() => ({ error: `The server answered ${response.status}.` }));
  throw new Failure(problem.error, response.status);
}

function content(response) {
  const type = response.headers.get("Content-Type");
  if (type.includes("json")) return response.json();
  return type.startsWith("text/") ? response.text() : response.blob();
}

/** A body with an `id` does no harm twice, so it is sent again if the connection fails. */
export async function api(path, body, { patience = PATIENCE, ...more } = {}) {
  const deadline = new AbortController();
  const timer = setTimeout(() => deadline.abort(), patience);
  const options = {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
    signal: deadline.signal,
    ...more,
  };
  try {
    for (let attempt = 1; ; attempt++) {
      try {
        return await content(await request(path, options));
      } catch (error) {
        if (deadline.signal.aborted) throw new Failure(NO_ANSWER);
        if (!(error.transient && body?.id && attempt < 5)) throw error;
        await pause(400 * attempt);
      }
    }
  } finally {
    clearTimeout(timer);
  }
}
