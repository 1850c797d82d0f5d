// Requests to the HTTP API.

import { createElement, createIcon } from "./dom.js";

export class ApiError extends Error {
  /** `status` is the HTTP status code, or 0 if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function sendRequest(path, options) {
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new ApiError("The server did not respond. Check that streamhash serve is still running.", 0);
  }
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  const message = isJson ? (await response.json()).error : `The server returned status ${response.status}.`;
  throw new ApiError(message, response.status);
}

export async function getJson(path, parameters = {}) {
  return (await sendRequest(`${path}?${encodeQueryString(parameters)}`)).json();
}

export function sendJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
}

export async function postJson(path, body) {
  return (await sendJson(path, body)).json();
}

function encodeQueryString(parameters) {
  return Object.entries(parameters)
    .filter(([, value]) => value != null)
    .map(([name, value]) => `${name}=${Array.from(String(value), encodeCodePoint).join("")}`)
    .join("&");
}

/** encodeURIComponent throws on a lone surrogate, which represents an undecodable byte of a file name. */
function encodeCodePoint(character) {
  if (character.isWellFormed()) return encodeURIComponent(character);
  const code = character.charCodeAt(0);
  const bytes = [0xed, 0x80 | ((code >> 6) & 0x3f), 0x80 | (code & 0x3f)];
  return bytes.map((byte) => `%${byte.toString(16)}`).join("");
}

/** Create the image of a row, which replaces itself with a placeholder if the photo cannot be read. */
export function createPhoto(id, size = "thumbnail") {
  const showPlaceholder = (event) =>
    event.target.replaceWith(
      createElement("span", { class: "placeholder" }, createIcon("missing"), "File unavailable"),
    );
  return createElement("img", {
    loading: size === "thumbnail" ? "lazy" : null,
    decoding: "async",
    draggable: "false",
    alt: "",
    onerror: showPlaceholder,
    src: `api/image?${encodeQueryString({ id, size })}`,
  });
}

/** Convert a response with parallel arrays to one object per row. */
export function convertToRows({ ids, distances, columns }) {
  return ids.map((id, index) => ({
    id,
    distance: distances?.[index],
    columns: Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, values[index]])),
  }));
}
