// Building blocks. Every string reaches the page as a text node or an attribute, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const grouped = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const number = (value) => grouped.format(value);
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const ms = (value) => `${number(value)}\u00a0ms`;

// A time within a call: in seconds, or from two minutes on as a player shows it. `among` is the latest shown beside it.
function clock(value, digits = 2, among = value) {
  if (among < 120000) return `${(value / 1000).toFixed(digits)}\u00a0s`;
  const shown = new Date(value).toISOString().slice(14, digits ? 20 + digits : 19);
  return value < 3600000 ? shown.replace(/^0/, "") : `${Math.floor(value / 3600000)}:${shown}`;
}

// Rounding never turns "nearly all" into 100% or "a few" into 0%.
const percent = (share) => `${Number((100 * (share % 1 ? Math.min(Math.max(share, 0.001), 0.999) : share)).toFixed(1))}%`;

// A remark, with what stands between backticks set as code.
const note = (words) => h("p", { class: "note" }, words.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part)));

// Each status has a shape of its own, so that colour only repeats what the shape says.
const ICONS = {
  pass: ["M8 1a7 7 0 100 14A7 7 0 008 1z", "M5 8.3l2 2 4-4.4"],
  fail: ["M3 1h10a2 2 0 012 2v10a2 2 0 01-2 2H3a2 2 0 01-2-2V3a2 2 0 012-2z", "M5.2 5.2l5.6 5.6m0-5.6l-5.6 5.6"],
  unknown: ["M7 1.4a1.2 1.2 0 012 0l6.8 11.8a1.2 1.2 0 01-1 1.8H1.2a1.2 1.2 0 01-1-1.8z", "M8 5.6v3.8m0 2.8v.1"],
  skipped: ["", "M5 8h6"],
};

function icon(status, label = null) {
  const [shape, stroke] = ICONS[status];
  return svg("svg", { class: `icon ${status}`, viewBox: "0 0 16 16", role: "img", "aria-hidden": !label && "true" },
    label && svg("title", {}, label), svg("path", { d: shape }), svg("path", { class: "stroke", d: stroke }));
}

// A drawing in real pixels, so that its text keeps its size. `draw(width)` gives its height and its shapes.
function figure(label, draw) {
  return Object.assign(h("div", { class: "figure", role: "img", "aria-label": label }), { draw });
}

function drawFigures() {
  const sized = [...document.querySelectorAll(".figure")].map((node) => [node, node.clientWidth]);
  for (const [node, width] of sized) {
    if (!width || width === node.drawnAt) continue;
    const [height, ...shapes] = node.draw(width);
    node.drawnAt = width;
    node.replaceChildren(svg("svg", { width, height }, shapes));
  }
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => ruler.measureText(text).width;

const rect = (kind, x, y, width, height, ...children) => svg("rect", { class: kind, x, y, width, height }, children);
const line = (kind, x1, y1, x2, y2) => svg("line", { class: kind, x1, y1, x2, y2 });
const text = (kind, x, y, words, anchor = "start") => svg("text", { class: kind, x, y, "text-anchor": anchor }, words);

function table(headings, rows) {
  return h("div", { class: "scroll", tabindex: 0 }, h("table", {},
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell)))))));
}

const keyFigures = (figures) =>
  h("dl", { class: "figures" }, figures.map(([value, name]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

function select(id, label, options, onchange) {
  return h("div", { class: "field" }, h("label", { for: id }, label),
    h("select", { id, onchange }, options.map(([value, words]) => h("option", { value }, words))));
}

function section(id, title, controls, ...children) {
  return h("section", { id, "aria-labelledby": `${id}-title` },
    h("div", { class: "heading" }, h("h2", { id: `${id}-title`, tabindex: -1 }, title), controls), children);
}
