// HTTP and DOM helpers. User text is inserted only as text nodes, never as HTML.

const SVG_TAGS = ["g", "path", "polygon", "rect", "text", "tspan"];

export const $ = (id) => document.getElementById(id);

/** Fetches a view of the server. A value of `query` that is an object is sent as JSON. */
export function getJson(path, query = {}) {
  const entries = Object.entries(query).map(([name, value]) => [name, typeof value === "object" ? JSON.stringify(value) : value]);
  return fetchJson(`${path}?${new URLSearchParams(entries)}`);
}

export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("nothing was saved, because undersea review is no longer running. Restart it");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

export function createElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS((SVG_TAGS.includes(tag) ? $("viewer") : document.body).namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value); // the page's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

/** Replaces the children only if their markup differs, since a replaced button would lose a click. */
export function updateChildren(parent, children) {
  if (parent.innerHTML !== children.map((child) => child.outerHTML).join("")) parent.replaceChildren(...children);
}

export const createSwatch = (colour) => createElement("i", { style: { background: colour } });

export function setStatus(text, isError = false) {
  $("status").textContent = text && `${text[0].toUpperCase()}${text.slice(1)}.`;
  $("status").classList.toggle("error", isError);
}

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const isSameFrame = (first, second) => String(first?.key) === String(second?.key);

export const ARROW_DIRECTIONS = Object.entries({ ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] });
