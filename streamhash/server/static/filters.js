// The filter panel: one control per column and an expression field, combined into one SQL predicate.

import { createButton, createElement, createIcon, createLink } from "./dom.js";
import { buildUrl, getParameter, navigateTo } from "./location.js";

const OPERATORS = {
  boolean: ["is"],
  number: ["min", "max"],
  date: ["from", "to"],
  timestamp: ["from", "to"],
  text: ["contains"],
  list: ["has"],
};
const OPERATOR_LABELS = {
  is: "is",
  min: "≥",
  max: "≤",
  from: "from",
  to: "to",
  contains: "contains",
  has: "has",
};
const FIELD_LABELS = { min: "Min", max: "Max", from: "From", to: "To", contains: "Contains", has: "Has" };

const quoteString = (text) => `'${text.replaceAll("'", "''")}'`;
const quoteIdentifier = (name) => `"${name.replaceAll('"', '""')}"`;

function buildCondition(column, operator, value) {
  const name = quoteIdentifier(column.name);
  switch (operator) {
    case "is":
      return `${name} = ${value === "true"}`;
    case "min":
      return `${name} >= ${value}`;
    case "max":
      return `${name} <= ${value}`;
    case "from":
      return `${name} >= ${quoteString(value)}`;
    case "to":
      return `${name} <= ${quoteString(column.type === "date" ? value : `${value} 23:59:59.999999`)}`;
    case "contains":
      return `${name} ilike ${quoteString(`%${value.replace(/[!%_]/g, "!$&")}%`)} escape '!'`;
    case "has":
      return `list_contains(${name}, ${quoteString(value)})`;
  }
}

/** Return the filters in the URL, as { parameter, label, condition }. */
function listActiveFilters(schema) {
  const filters = [];
  for (const column of schema.columns) {
    for (const operator of OPERATORS[column.type]) {
      const parameter = `${operator}.${column.name}`;
      const value = getParameter(parameter);
      if (!value) continue;
      const label = `${column.name} ${OPERATOR_LABELS[operator]} ${value}`;
      filters.push({ parameter, label, condition: buildCondition(column, operator, value) });
    }
  }
  const expression = getParameter("where");
  if (expression) filters.unshift({ parameter: "where", label: expression, condition: expression });
  return filters;
}

/** Return the SQL predicate of the active filters, or null. */
export function buildPredicate(schema) {
  const conditions = listActiveFilters(schema).map((filter) => filter.condition);
  if (conditions.length <= 1) return conditions[0] ?? null;
  return conditions.map((condition) => `(${condition})`).join(" and ");
}

function buildUnfilteredUrl(schema) {
  return buildUrl(Object.fromEntries(listActiveFilters(schema).map((filter) => [filter.parameter, null])));
}

export function createClearFiltersButton(schema, className = "button") {
  return createButton("Clear filters", () => navigateTo(buildUnfilteredUrl(schema)), className);
}

export function createFilterChips(schema) {
  const chips = listActiveFilters(schema).map(({ parameter, label }) =>
    createLink(
      buildUrl({ [parameter]: null, item: null }),
      { class: "chip", "aria-label": `Remove filter: ${label}` },
      createElement("span", {}, label),
      createIcon("close"),
    ),
  );
  return createElement("div", { class: "chips" }, chips);
}

function createField(column, operator, columnIndex) {
  const attributes = {
    name: `${operator}.${column.name}`,
    "aria-label": `${column.name} ${operator}`,
    placeholder: FIELD_LABELS[operator],
  };
  const createOption = (value, label) => createElement("option", { value }, label);
  if (column.type === "boolean") {
    const options = [createOption("", "Any"), createOption("true", "Yes"), createOption("false", "No")];
    return createElement("select", attributes, options);
  }
  if (column.type === "number") return createElement("input", { ...attributes, type: "number", step: "any" });
  if (operator === "from" || operator === "to") {
    const input = createElement("input", { ...attributes, type: "date", required: true });
    return createElement("label", { class: "date-field" }, FIELD_LABELS[operator], input);
  }
  const listId = `values-${columnIndex}`;
  return [
    createElement("input", { ...attributes, type: "text", list: listId, autocomplete: "off" }),
    createElement(
      "datalist",
      { id: listId },
      column.values.map((value) => createOption(value)),
    ),
  ];
}

function createExampleExpression(schema) {
  const column = schema.columns.find(({ name, type }) => type === "number" && /^\w+$/.test(name));
  return column ? `${column.name} > 1000` : "id is not null";
}

/** Fill `panel` with the controls, and return a function that sets them from the URL. */
export function initializeFilterPanel(panel, schema) {
  const applyField = ({ name, value }) => {
    const newValue = value.trim() || null;
    if (newValue !== getParameter(name)) navigateTo(buildUrl({ [name]: newValue, item: null }));
  };
  const applyOnEnter = (event) => {
    if (event.key !== "Enter" || event.shiftKey || !event.target.name) return;
    event.preventDefault();
    applyField(event.target);
  };
  const groups = schema.columns.map((column, columnIndex) =>
    createElement(
      "fieldset",
      { class: `fields-${column.type}` },
      createElement("legend", {}, column.name),
      OPERATORS[column.type].flatMap((operator) => createField(column, operator, columnIndex)),
    ),
  );
  const expression = createElement("textarea", {
    name: "where",
    rows: 2,
    spellcheck: "false",
    placeholder: createExampleExpression(schema),
    "aria-label": "Filter expression",
  });
  const clearButton = createClearFiltersButton(schema, "text-button");
  const form = createElement(
    "form",
    { novalidate: true, onchange: (event) => applyField(event.target), onkeydown: applyOnEnter },
    createElement("header", {}, createElement("h2", {}, "Filters"), clearButton),
    createElement("fieldset", {}, createElement("legend", {}, "SQL expression"), expression),
    groups,
  );
  panel.replaceChildren(form);

  return function updateControls() {
    for (const field of form.querySelectorAll("[name]")) {
      const value = getParameter(field.name) ?? "";
      if (field.value !== value) field.value = value;
    }
    clearButton.hidden = listActiveFilters(schema).length === 0;
  };
}
