// The detail dialog: the large photo, the columns and the nearest neighbors of one row.

import { convertToRows, createPhoto, getJson, postJson } from "./api.js";
import {
  createElement,
  createIcon,
  createLink,
  createLoadingMessage,
  formatDistance,
  formatValue,
  splitPhotoId,
} from "./dom.js";
import { buildUrl, navigateTo } from "./location.js";
import { buildSimilarUrl } from "./results.js";

const NEIGHBOR_COUNT = 9;

/** Return an element that shows a loading message until `content`, a promise of an element, settles. */
function createAsyncSection(title, content) {
  const placeholder = createLoadingMessage("Loading…");
  content
    .catch((error) => createElement("p", { role: "alert" }, error.message))
    .then((element) => placeholder.replaceWith(element));
  return createElement("section", {}, createElement("h3", {}, title), placeholder);
}

async function loadColumns(schema, id) {
  const row = await getJson("row", { id });
  const fields = schema.columns
    .filter(({ name }) => row.columns[name] != null)
    .map((column) => [column.name, formatValue(row.columns[column.name], column)]);
  if (row.labels.length > 0) fields.push(["labels", formatValue(row.labels)]);
  fields.push(["id", String(row.id)]);
  const items = fields.flatMap(([name, text]) => [
    createElement("dt", {}, name),
    createElement("dd", {}, text),
  ]);
  return createElement("dl", {}, items);
}

async function loadNeighbors(schema, id) {
  const hits = convertToRows(await postJson("search", { id, k: NEIGHBOR_COUNT + 1 }));
  const neighbors = hits.filter((hit) => String(hit.id) !== id).slice(0, NEIGHBOR_COUNT);
  if (neighbors.length === 0) return createElement("p", {}, "The index has no other rows.");
  const items = neighbors.map((hit) => {
    const link = createLink(
      buildUrl({ item: hit.id }),
      { "aria-label": schema.has_photos ? splitPhotoId(hit.id).name : null },
      schema.has_photos ? createPhoto(hit.id) : createElement("span", {}, String(hit.id)),
      createElement("small", { title: "Distance" }, formatDistance(hit.distance)),
    );
    return createElement("li", {}, link);
  });
  return createElement("ol", { class: schema.has_photos ? "neighbor-grid" : "neighbor-list" }, items);
}

function createIconButton(iconName, label, onclick) {
  const attributes = { type: "button", class: "icon-button", "aria-label": label, title: label };
  return createElement("button", { ...attributes, disabled: !onclick, onclick }, createIcon(iconName));
}

/** Show row `id` in `dialog`. `resultIds` is the order that the previous and next buttons follow. */
export function showDetail(dialog, schema, id, resultIds) {
  const position = resultIds.indexOf(id);
  const createStep = (offset) => {
    const adjacentId = position < 0 ? undefined : resultIds[position + offset];
    return adjacentId === undefined
      ? null
      : () => navigateTo(buildUrl({ item: adjacentId }), { replace: true });
  };
  const steps = { ArrowLeft: createStep(-1), ArrowRight: createStep(1) };
  const close = () => navigateTo(buildUrl({ item: null }));
  const title = createElement("h2", { tabindex: -1 }, schema.has_photos ? splitPhotoId(id).name : id);
  const panel = createElement(
    "div",
    { class: "detail-panel" },
    createElement(
      "header",
      {},
      title,
      createIconButton("previous", "Previous", steps.ArrowLeft),
      createIconButton("next", "Next", steps.ArrowRight),
      createIconButton("close", "Close", close),
    ),
    createLink(buildSimilarUrl(id), { class: "button primary" }, createIcon("similar"), "More like this"),
    createAsyncSection("Columns", loadColumns(schema, id)),
    createAsyncSection("Nearest neighbors", loadNeighbors(schema, id)),
  );
  dialog.replaceChildren(
    ...(schema.has_photos ? [createElement("figure", {}, createPhoto(id, "large"))] : []),
    panel,
  );
  dialog.onkeydown = (event) => {
    if (!event.altKey && !event.metaKey) steps[event.key]?.();
  };
  dialog.onclick = (event) => {
    if (event.target === dialog) close();
  };
  dialog.oncancel = close;
  if (!dialog.open) dialog.showModal();
  title.focus();
}
