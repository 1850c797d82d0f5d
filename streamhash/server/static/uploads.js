// Image queries. The vector and a preview stay in the browser's storage, so that the URL can name them.

import { sendRequest } from "./api.js";

const STORAGE_KEY = "streamhash-image-queries";
const MAX_STORED_QUERIES = 20;
const PREVIEW_SIZE = 96;
const pendingQueries = new Map();

function readStoredQueries() {
  return JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
}

/** Return a data URL, or null for a format such as HEIC that only the server can decode. */
async function createPreview(file) {
  const bitmap = await createImageBitmap(file, { resizeWidth: PREVIEW_SIZE }).catch(() => null);
  if (!bitmap) return null;
  const canvas = Object.assign(document.createElement("canvas"), {
    width: bitmap.width,
    height: bitmap.height,
  });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas.toDataURL("image/webp");
}

async function encodeImage(key, file) {
  const response = await sendRequest("embed", { method: "POST", body: file });
  const query = {
    key,
    name: file.name,
    vector: (await response.json()).vector,
    preview: await createPreview(file),
  };
  localStorage.setItem(
    STORAGE_KEY,
    JSON.stringify([query, ...readStoredQueries()].slice(0, MAX_STORED_QUERIES)),
  );
  return query;
}

/** Start encoding `file`, and return its key. */
export function uploadImage(file) {
  const key = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
  pendingQueries.set(key, encodeImage(key, file));
  return key;
}

/** Return { name, vector, preview } of an uploaded image. */
export async function loadImageQuery(key) {
  const query = (await pendingQueries.get(key)) ?? readStoredQueries().find((stored) => stored.key === key);
  if (!query) throw new Error("This browser no longer has the query image. Drop or paste it again.");
  return query;
}
