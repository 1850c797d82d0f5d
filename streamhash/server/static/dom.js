// Element construction and value formatting. Strings become text nodes, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Create an element. An attribute named `onEVENT` is a listener; null and false values are omitted. */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function createIcon(name) {
  const icon = document.createElementNS(SVG_NAMESPACE, "svg");
  icon.setAttribute("class", "icon");
  icon.setAttribute("aria-hidden", "true");
  icon.appendChild(document.createElementNS(SVG_NAMESPACE, "use")).setAttribute("href", `#icon-${name}`);
  return icon;
}

export function createLink(href, attributes, ...children) {
  return createElement("a", { href, "data-navigate": true, ...attributes }, ...children);
}

export function createButton(label, onclick, className = "button") {
  return createElement("button", { type: "button", class: className, onclick }, label);
}

/** Create an empty or error state, with optional actions that say what to do next. */
export function createMessage(iconName, title, explanation, ...actions) {
  return createElement(
    "div",
    { class: "message", role: iconName === "alert" ? "alert" : "status" },
    createIcon(iconName),
    createElement("h2", {}, title),
    createElement("p", {}, explanation),
    createElement("div", { class: "actions" }, ...actions),
  );
}

export function createLoadingMessage(text) {
  return createElement("p", { class: "loading", role: "status" }, text);
}

export function formatCount(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatBytes(byteCount) {
  const exponent = Math.min(4, Math.floor(Math.log10(Math.max(1, byteCount)) / 3));
  const value = (byteCount / 1000 ** exponent).toLocaleString(undefined, { maximumSignificantDigits: 3 });
  return `${value} ${["B", "kB", "MB", "GB", "TB"][exponent]}`;
}

export function formatDistance(distance) {
  const isShort = Number.isInteger(distance) || Math.abs(distance) >= 1000;
  return distance.toFixed(isShort ? 0 : 3).replace(/^-(?=0\.0+$)/, "");
}

export function formatValue(value, column) {
  if (value == null) return "—";
  if (Array.isArray(value)) return value.join(", ");
  if (column?.type === "timestamp") return value.slice(0, 19).replace("T", " ");
  if (column?.name === "file_size" && typeof value === "number") return formatBytes(value);
  return String(value);
}

/** Split a photo id into its directory or container, and its file name. */
export function splitPhotoId(id) {
  const text = String(id);
  const index = text.lastIndexOf("/");
  return { directory: text.slice(0, Math.max(0, index)), name: text.slice(index + 1) };
}
