// The collection or the results of a query, as a photo grid or a table that extends on scrolling.

import { convertToRows, createPhoto, getJson, postJson } from "./api.js";
import {
  createButton,
  createElement,
  createIcon,
  createLink,
  createLoadingMessage,
  createMessage,
  formatCount,
  formatDistance,
  formatValue,
  splitPhotoId,
} from "./dom.js";
import { buildPredicate, createClearFiltersButton, createFilterChips } from "./filters.js";
import { NO_QUERY, buildUrl, getParameter } from "./location.js";
import { loadImageQuery } from "./uploads.js";

const PAGE_SIZE = 60;
const MAX_SEARCH_RESULTS = 3000;

export const buildSimilarUrl = (id) => buildUrl({ ...NO_QUERY, like: id });

function createTile(row) {
  const { name } = splitPhotoId(row.id);
  const tile = createElement(
    "li",
    { class: "tile" },
    createLink(buildUrl({ item: row.id }), { class: "row-link", "aria-label": name }, createPhoto(row.id)),
    createElement(
      "div",
      { class: "caption" },
      createElement("span", {}, name),
      row.distance != null && createElement("small", { title: "Distance" }, formatDistance(row.distance)),
    ),
    createLink(
      buildSimilarUrl(row.id),
      { class: "similar-link", title: "More like this", "aria-label": "More like this" },
      createIcon("similar"),
    ),
  );
  const aspectRatio = row.columns.width / row.columns.height || 1;
  tile.style.setProperty("--aspect-ratio", Math.min(2, Math.max(0.65, aspectRatio)));
  return tile;
}

function createTableRow(row, columns) {
  const createCell = (text, type) => createElement("td", { class: type }, text);
  return createElement(
    "tr",
    {},
    createCell(createLink(buildUrl({ item: row.id }), { class: "row-link" }, String(row.id))),
    row.distance != null && createCell(formatDistance(row.distance), "number"),
    columns.map((column) => createCell(formatValue(row.columns[column.name], column), column.type)),
    createCell(createLink(buildSimilarUrl(row.id), { class: "text-button" }, "More like this"), "row-action"),
  );
}

/** Return the element that displays rows, and a function that appends one. */
function createRowContainer(schema, hasDistances) {
  if (schema.has_photos) {
    const grid = createElement("ol", { class: "grid" });
    return { container: grid, appendRow: (row) => grid.append(createTile(row)) };
  }
  const headers = [
    { name: "id" },
    ...(hasDistances ? [{ name: "distance", type: "number" }] : []),
    ...schema.columns,
  ];
  const headerCells = headers.map(({ name, type }) =>
    createElement("th", { class: type, scope: "col" }, name),
  );
  const head = createElement("thead", {}, createElement("tr", {}, headerCells, createElement("td")));
  const body = createElement("tbody");
  return {
    container: createElement("div", { class: "table" }, createElement("table", {}, head, body)),
    appendRow: (row) => body.append(createTableRow(row, schema.columns)),
  };
}

/** Move the focus to the adjacent row link in the direction of an arrow key. */
function moveFocus(event) {
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
  if (!step || event.altKey || event.metaKey || !event.target.matches(".row-link")) return;
  const links = [...event.currentTarget.querySelectorAll(".row-link")];
  const index = links.indexOf(event.target);
  const candidates = step > 0 ? links.slice(index + 1) : links.slice(0, index).reverse();
  const origin = event.target.getBoundingClientRect();
  const isVertical = event.key === "ArrowUp" || event.key === "ArrowDown";
  const isAligned = (link) => {
    const { top, left, right } = link.getBoundingClientRect();
    const center = (origin.left + origin.right) / 2;
    return top !== origin.top && (step > 0 ? right >= center : left <= center);
  };
  event.preventDefault();
  (isVertical ? candidates.find(isAligned) : candidates[0])?.focus();
}

/** Return the title and preview of the query in the URL, and a function that returns its request fields. */
function describeQuery(schema) {
  const text = getParameter("q");
  const id = getParameter("like");
  const imageKey = getParameter("image");
  if (text !== null) return { title: `“${text}”`, getFields: () => ({ text }) };
  if (id !== null) {
    const title = `Similar to ${schema.has_photos ? splitPhotoId(id).name : id}`;
    return { title, preview: schema.has_photos && createPhoto(id), getFields: () => ({ id }) };
  }
  if (imageKey === null) return null;
  const preview = createElement("img", { alt: "", hidden: true });
  const getFields = async () => {
    const image = await loadImageQuery(imageKey);
    if (image.preview) Object.assign(preview, { src: image.preview, hidden: false });
    return { vector: image.vector };
  };
  return { title: "Similar to your image", preview, getFields };
}

/** Return the view of the current URL as { element, title, ids }. `ids` grows as pages load. */
export function createResultsView(schema) {
  const query = describeQuery(schema);
  const where = buildPredicate(schema);
  const noun = schema.has_photos ? "photo" : "row";
  const title = query?.title ?? (where ? `Matching ${noun}s` : `All ${noun}s`);
  const ids = new Set();
  const summary = createElement("p", { role: "status" });
  const footer = createElement("footer");
  const { container, appendRow } = createRowContainer(schema, query !== null);
  const createShowAllLink = (className) =>
    createLink(buildUrl(NO_QUERY), { class: className }, `Show all ${noun}s`);
  let requestedCount = 0;

  async function fetchNextPage() {
    if (!query) {
      const page = await getJson("rows", { where, offset: requestedCount, limit: PAGE_SIZE });
      requestedCount += page.ids.length;
      const isLast = page.ids.length === 0 || requestedCount >= page.total;
      return { page, isLast, summaryText: formatCount(page.total, noun) };
    }
    // The API has no offset, because approximate results for a larger k can rank differently.
    const k = Math.min(MAX_SEARCH_RESULTS, Math.max(PAGE_SIZE, 2 * requestedCount));
    const page = await postJson("search", { ...(await query.getFields()), k, where, columns: "*" });
    requestedCount = k;
    const isLast = page.ids.length < k || k === MAX_SEARCH_RESULTS;
    return { page, isLast, summaryText: "Nearest first" };
  }

  function createEndMessage() {
    if (ids.size > 0) {
      const isTruncated = query && ids.size >= MAX_SEARCH_RESULTS;
      const text = isTruncated ? "No more results are loaded. Add a filter to see others." : "End of results";
      return createElement("p", { class: "end" }, text);
    }
    if (where) {
      const explanation = "Widen a range or remove a filter.";
      return createMessage("filter", `No ${noun}s match`, explanation, createClearFiltersButton(schema));
    }
    const command = schema.has_photos ? "streamhash sync" : "streamhash add";
    return createMessage(
      "image",
      "This index is empty",
      `Add ${noun}s with ${command}, then reload this page.`,
    );
  }

  function createErrorMessage(error) {
    const isInvalid = error.status === undefined || (error.status >= 400 && error.status < 500);
    return createMessage(
      "alert",
      isInvalid ? "This search cannot run" : "The results did not load",
      error.message,
      !isInvalid && createButton("Try again", loadNextPage),
      where && createClearFiltersButton(schema),
      query && createShowAllLink("button"),
    );
  }

  const observer = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && loadNextPage(), {
    rootMargin: "600px",
  });

  async function loadNextPage() {
    observer.disconnect();
    footer.replaceChildren(createLoadingMessage(query && ids.size === 0 ? "Searching…" : "Loading…"));
    try {
      const { page, isLast, summaryText } = await fetchNextPage();
      for (const row of convertToRows(page).filter(({ id }) => !ids.has(String(id)))) {
        ids.add(String(row.id));
        appendRow(row);
      }
      container.hidden = ids.size === 0;
      summary.textContent = summaryText;
      footer.replaceChildren(isLast ? createEndMessage() : createButton("Load more", loadNextPage));
      if (!isLast) observer.observe(footer);
    } catch (error) {
      footer.replaceChildren(createErrorMessage(error));
    }
  }

  const header = createElement(
    "header",
    { class: "view-header" },
    query?.preview && createElement("div", { class: "query-preview" }, query.preview),
    createElement("div", { class: "view-title" }, createElement("h1", {}, title), summary),
    query && createShowAllLink("text-button"),
  );
  container.hidden = true;
  loadNextPage();
  const chips = createFilterChips(schema);
  return {
    element: createElement("section", { onkeydown: moveFocus }, header, chips, container, footer),
    title,
    ids,
  };
}
