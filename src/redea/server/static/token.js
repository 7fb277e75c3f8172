// Keeps the token. One for all sessions is shared by the browser's tabs, in localStorage. One for a
// single session stays in its tab, in sessionStorage.

const KEY = "redea-token";
let secret = null;

export const currentToken = () => secret;
export const browserToken = () => localStorage.getItem(KEY);
export const tabToken = () => sessionStorage.getItem(KEY);

export function keepToken(given, { forBrowser }) {
  secret = given;
  if (forBrowser) sessionStorage.removeItem(KEY);
  (forBrowser ? localStorage : sessionStorage).setItem(KEY, given);
}

export function forgetToken(given) {
  for (const storage of [localStorage, sessionStorage]) {
    if (storage.getItem(KEY) === given) storage.removeItem(KEY);
  }
}

export function signOut(reason) {
  forgetToken(secret);
  secret = null;
  dispatchEvent(new CustomEvent("signedout", { detail: reason }));
}

addEventListener("storage", ({ key, oldValue, newValue }) => {
  if (key === KEY && secret && oldValue === secret && !newValue)
    signOut("You were signed out in another tab.");
});
