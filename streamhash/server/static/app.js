// Entry point: loads the schema, binds the search inputs, and renders the view that the URL describes.

import { getJson } from "./api.js";
import { showDetail } from "./detail.js";
import { createButton, createLoadingMessage, createMessage, formatCount } from "./dom.js";
import { createDuplicatesView } from "./duplicates.js";
import { initializeFilterPanel } from "./filters.js";
import { NO_QUERY, buildUrl, getParameter, navigateTo } from "./location.js";
import { createResultsView } from "./results.js";
import { uploadImage } from "./uploads.js";

const MAX_CACHED_VIEWS = 8;

const getElement = (id) => document.getElementById(id);
const viewContainer = getElement("view");
const searchInput = getElement("search-input");
const dialog = getElement("detail");

/** Return a function that renders the URL. Back and Forward restore a cached view and its scroll offset. */
function createRenderer(schema) {
  const updateFilterControls = initializeFilterPanel(getElement("filter-panel"), schema);
  const cachedViews = new Map();
  let view = null;

  function replaceView(url, isHistoryNavigation) {
    if (view) view.scrollOffset = scrollY;
    const isDuplicates = getParameter("view") === "duplicates";
    const cachedView = isHistoryNavigation ? cachedViews.get(url) : null;
    view = cachedView ?? { url, ...(isDuplicates ? createDuplicatesView : createResultsView)(schema) };
    cachedViews.delete(url);
    if (!isDuplicates) cachedViews.set(url, view);
    if (cachedViews.size > MAX_CACHED_VIEWS) cachedViews.delete(cachedViews.keys().next().value);
    viewContainer.replaceChildren(view.element);
    scrollTo(0, view.scrollOffset ?? 0);
    document.title = `${view.title} · ${schema.name}`;
    searchInput.value = getParameter(schema.supports_text ? "q" : "like") ?? "";
    updateFilterControls();
    updateTabs(isDuplicates);
  }

  return function render(event) {
    const url = buildUrl({ item: null });
    const itemId = getParameter("item");
    const isHistoryNavigation = event?.type === "popstate";
    const isRepeatedSearch = !isHistoryNavigation && itemId === null && !dialog.open;
    if (itemId === null) dialog.close();
    if (url !== view?.url || isRepeatedSearch) replaceView(url, isHistoryNavigation);
    if (itemId !== null) showDetail(dialog, schema, itemId, [...(view.ids ?? [])]);
  };
}

function updateTabs(isDuplicates) {
  const searchTab = getElement("search-tab");
  const duplicatesTab = getElement("duplicates-tab");
  searchTab.href = buildUrl(NO_QUERY);
  duplicatesTab.href = buildUrl({ ...NO_QUERY, view: "duplicates" });
  searchTab.ariaCurrent = isDuplicates ? null : "page";
  duplicatesTab.ariaCurrent = isDuplicates ? "page" : null;
}

function bindSearchBox(schema) {
  const textHint = schema.supports_text ? "Describe a photo" : "Enter an id to find similar rows";
  searchInput.placeholder = schema.supports_images ? `${textHint}, or drop an image` : textHint;
  getElement("search-form").addEventListener("submit", (event) => {
    event.preventDefault();
    navigateTo(
      buildUrl({ ...NO_QUERY, [schema.supports_text ? "q" : "like"]: searchInput.value.trim() || null }),
    );
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || dialog.open || event.target.matches("input, textarea, select")) return;
    event.preventDefault();
    searchInput.focus();
    searchInput.select();
  });
}

function bindImageInputs() {
  const uploadButton = getElement("upload-button");
  const uploadInput = getElement("upload-input");
  const dropTarget = getElement("drop-target");
  const searchByImage = (event, files) => {
    if (files.length === 0) return;
    event.preventDefault();
    navigateTo(buildUrl({ ...NO_QUERY, image: uploadImage(files[0]) }));
  };
  uploadButton.hidden = false;
  uploadButton.addEventListener("click", () => uploadInput.click());
  uploadInput.addEventListener("change", (event) => {
    searchByImage(event, uploadInput.files);
    uploadInput.value = "";
  });
  addEventListener("paste", (event) => searchByImage(event, event.clipboardData.files));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dropTarget.hidden = false;
  });
  addEventListener("dragleave", (event) => {
    if (event.relatedTarget === null) dropTarget.hidden = true;
  });
  addEventListener("drop", (event) => {
    dropTarget.hidden = true;
    searchByImage(event, event.dataTransfer.files);
  });
}

function bindNavigation(render) {
  history.scrollRestoration = "manual";
  addEventListener("popstate", render);
  addEventListener("locationchange", render);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[data-navigate]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigateTo(link.href);
  });
  const filterToggle = getElement("filter-toggle");
  filterToggle.addEventListener("click", () => {
    filterToggle.ariaExpanded = String(document.body.classList.toggle("filters-open"));
  });
}

async function startPage() {
  viewContainer.replaceChildren(createLoadingMessage("Loading…"));
  let schema;
  try {
    schema = await getJson("schema");
  } catch (error) {
    const retryButton = createButton("Try again", startPage);
    viewContainer.replaceChildren(
      createMessage("alert", "The index did not load", error.message, retryButton),
    );
    return;
  }
  getElement("index-name").textContent = schema.name;
  getElement("index-size").textContent = formatCount(schema.rows, schema.has_photos ? "photo" : "row");
  const render = createRenderer(schema);
  bindNavigation(render);
  bindSearchBox(schema);
  if (schema.supports_images) bindImageInputs();
  render();
}

startPage();
