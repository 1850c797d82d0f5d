// The page state, all of which is in the query string.
//
//   q, like, image   the query: text, a row id, or the key of an uploaded image
//   item             the id of the row in the detail view
//   view, keep       "duplicates", and the rule that selects the kept file
//   where            a filter expression
//   OPERATOR.COLUMN  the value of a filter control

const ID_PARAMETERS = new Set(["like", "item"]);

export const NO_QUERY = { q: null, like: null, image: null, item: null, view: null, keep: null };

// URLSearchParams would replace the lone surrogates of an undecodable file name.
function escapeId(id) {
  const escapeCharacter = (character) => `\\${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(id).replace(/[\\\p{Surrogate}]/gu, escapeCharacter);
}

function unescapeId(text) {
  return text.replace(/\\([0-9a-f]{4})/g, (_, code) => String.fromCharCode(parseInt(code, 16)));
}

export function getParameter(name) {
  const value = new URLSearchParams(location.search).get(name);
  return value !== null && ID_PARAMETERS.has(name) ? unescapeId(value) : value;
}

/** Return the current URL with `changes` applied. A null value removes its parameter. */
export function buildUrl(changes) {
  const parameters = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) parameters.delete(name);
    else parameters.set(name, ID_PARAMETERS.has(name) ? escapeId(value) : value);
  }
  return parameters.size ? `?${parameters}` : "./";
}

export function navigateTo(url, { replace = false } = {}) {
  const isCurrent = new URL(url, location).href === location.href;
  history[replace || isCurrent ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("locationchange"));
}
