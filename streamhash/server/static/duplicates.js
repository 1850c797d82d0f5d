// The duplicates view: progress of the job, groups side by side, the choice of the kept file, and the plan.

import { createPhoto, getJson, postJson, sendJson } from "./api.js";
import {
  createButton,
  createElement,
  createIcon,
  createLink,
  createMessage,
  formatBytes,
  formatCount,
  formatDistance,
  splitPhotoId,
} from "./dom.js";
import { buildPredicate, createClearFiltersButton, createFilterChips } from "./filters.js";
import { buildUrl, getParameter, navigateTo } from "./location.js";

const POLL_INTERVAL_MILLISECONDS = 250;
const GROUPS_PER_PAGE = 20;
const KEEP_RULES = { largest: "Keep the largest", oldest: "Keep the oldest", first: "Keep the first added" };
const MATCH_LABELS = { identical: "Identical file", copy: "Edited copy", similar: "Similar" };
const KEEP_ALL = true; // a choice is this value or an id

/** The user's choices for one job, by group number. They survive a reload of the tab. */
class Choices {
  constructor(jobId) {
    this.storageKey = `streamhash-choices-${jobId}`;
    this.byGroup = new Map(JSON.parse(sessionStorage.getItem(this.storageKey)));
  }

  setChoice(groupNumber, choice) {
    this.byGroup.set(groupNumber, choice);
    sessionStorage.setItem(this.storageKey, JSON.stringify([...this.byGroup]));
  }

  isKept(member) {
    const choice = this.byGroup.get(member.group);
    return choice === undefined ? member.keep : choice === KEEP_ALL || choice === member.id;
  }

  buildRequest() {
    const entries = [...this.byGroup];
    return {
      keep: entries.filter(([, choice]) => choice !== KEEP_ALL).map(([, id]) => id),
      keep_groups: entries.filter(([, choice]) => choice === KEEP_ALL).map(([groupNumber]) => groupNumber),
    };
  }
}

function describeMember(member) {
  const { width, height, file_size: fileSize } = member.columns;
  const facts = [
    width && height && `${width} × ${height}`,
    typeof fileSize === "number" && formatBytes(fileSize),
    member.keep ? "Suggested" : (MATCH_LABELS[member.match] ?? `Distance ${formatDistance(member.distance)}`),
  ];
  return facts.filter(Boolean).join(" · ");
}

function createGroup(schema, group, choices) {
  const applyChoice = (choice) => {
    choices.setChoice(group.group, choice);
    updateCards();
  };
  const cards = group.members.map((member) => {
    const { directory, name } = schema.has_photos ? splitPhotoId(member.id) : { name: String(member.id) };
    const detailUrl = buildUrl({ item: member.id });
    return createElement(
      "li",
      { class: "card" },
      schema.has_photos &&
        createLink(detailUrl, { class: "card-photo", tabindex: -1 }, createPhoto(member.id)),
      createLink(detailUrl, { class: "card-name", title: member.id }, name),
      directory && createElement("small", { class: "card-directory" }, createElement("bdi", {}, directory)),
      createElement("small", {}, describeMember(member)),
      createButton("", () => applyChoice(member.id), "button keep-button"),
    );
  });

  function updateCards() {
    for (const [index, card] of cards.entries()) {
      const isKept = choices.isKept(group.members[index]);
      const button = card.querySelector("button");
      card.classList.toggle("kept", isKept);
      button.setAttribute("aria-pressed", isKept);
      button.replaceChildren(...(isKept ? [createIcon("check"), "Kept"] : ["Keep this instead"]));
    }
  }

  updateCards();
  const omittedCount = group.size - group.members.length;
  return createElement(
    "article",
    { class: "group" },
    createElement(
      "header",
      {},
      createElement("h2", {}, formatCount(group.size, schema.has_photos ? "file" : "row")),
      omittedCount > 0 && createElement("small", {}, `${omittedCount.toLocaleString()} more are in the plan`),
      createButton("Keep all", () => applyChoice(KEEP_ALL), "text-button"),
    ),
    createElement("ol", {}, cards),
  );
}

async function downloadPlan(jobId, choices) {
  const response = await sendJson(`duplicates/${jobId}/plan`, choices.buildRequest());
  const url = URL.createObjectURL(await response.blob());
  createElement("a", { href: url, download: "deduplication-plan.csv" }).click();
  URL.revokeObjectURL(url);
}

function summarizePlan(schema, status) {
  const removable = formatCount(status.removable_rows, schema.has_photos ? "extra file" : "extra row");
  const size = status.removable_bytes ? ` (${formatBytes(status.removable_bytes)})` : "";
  return `${formatCount(status.group_count, "group")} with ${removable}${size}. Nothing is deleted here.`;
}

/** Return the view of the current URL as { element, title }. Polling stops when it leaves the document. */
export function createDuplicatesView(schema) {
  const keep = getParameter("keep") ?? (schema.has_photos ? "largest" : "first");
  const where = buildPredicate(schema);
  const summary = createElement("p", { role: "status" });
  const groupList = createElement("div", { class: "groups" });
  const footer = createElement("footer");
  const downloadButton = createButton([createIcon("download"), "Download plan"], null, "button primary");
  const keepSelect = createElement(
    "select",
    { "aria-label": "Rule", onchange: (event) => navigateTo(buildUrl({ keep: event.target.value })) },
    Object.entries(KEEP_RULES).map(([value, label]) =>
      createElement("option", { value, selected: value === keep }, label),
    ),
  );
  const header = createElement(
    "header",
    { class: "view-header" },
    createElement("div", { class: "view-title" }, createElement("h1", {}, "Duplicates"), summary),
    schema.has_photos && keepSelect,
    downloadButton,
  );
  const element = createElement("section", {}, header, createFilterChips(schema), groupList, footer);

  function showError(error) {
    const actions = [createButton("Try again", runJob), where && createClearFiltersButton(schema)];
    footer.replaceChildren(createMessage("alert", "The duplicates did not load", error.message, ...actions));
    footer.scrollIntoView({ block: "nearest" });
  }

  /** Return the finished status, or null if the user has left the view. */
  async function waitForJob() {
    const progress = createElement("progress", { "aria-label": "Progress" });
    const explanation = "You can search meanwhile. The work continues on the server.";
    const message = createMessage("similar", "Finding duplicates", explanation, progress);
    footer.replaceChildren(message);
    let status = await postJson("duplicates", { keep, where });
    while (status.state !== "finished") {
      summary.textContent = status.state === "queued" ? "Waiting for another job" : status.stage;
      if (status.progress === null) progress.removeAttribute("value");
      else progress.value = status.progress;
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MILLISECONDS));
      if (!element.isConnected) return null;
      status = await getJson(`duplicates/${status.job}`, { limit: 1 });
    }
    return status;
  }

  function showPlan(status) {
    const choices = new Choices(status.job);
    const observer = new IntersectionObserver(
      (entries) => entries.at(-1).isIntersecting && loadGroups().catch(showError),
      { rootMargin: "600px" },
    );

    async function loadGroups() {
      observer.disconnect();
      const parameters = { offset: groupList.childElementCount, limit: GROUPS_PER_PAGE };
      const { groups } = await getJson(`duplicates/${status.job}`, parameters);
      groupList.append(...groups.map((group) => createGroup(schema, group, choices)));
      if (groupList.childElementCount < status.group_count) observer.observe(footer);
    }

    summary.textContent = summarizePlan(schema, status);
    downloadButton.disabled = false;
    downloadButton.onclick = () => downloadPlan(status.job, choices).catch(showError);
    footer.replaceChildren();
    return loadGroups();
  }

  async function runJob() {
    downloadButton.disabled = true;
    groupList.replaceChildren();
    try {
      const status = await waitForJob();
      if (status === null) return;
      if (status.group_count > 0) return await showPlan(status);
      summary.textContent = "";
      const explanation = where
        ? "Clear the filters to check the whole index."
        : "There is nothing to remove.";
      const action = where && createClearFiltersButton(schema);
      footer.replaceChildren(createMessage("check", "No duplicates found", explanation, action));
    } catch (error) {
      showError(error);
    }
  }

  runJob();
  return { element, title: "Duplicates" };
}
