// Builds elements and formats figures. Strings only ever become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const replaceContent = (node, ...children) => {
  node.replaceChildren();
  fill(node, {}, children);
};

const unique = (values) => [...new Set(values)];

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// JSON has no infinity, so such figures arrive as strings.
const toNumber = (value) => (value === null || value === undefined ? null : Number(value));

function figure(value) {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "inf";
  return value === 0 ? "0" : value.toExponential(1);
}

function multiple(ratio) {
  if (ratio === null) return "";
  if (!Number.isFinite(ratio)) return "∞";
  if (ratio >= 1000) return ratio.toExponential(0).replace("+", "");
  return ratio.toFixed(ratio < 1 ? 2 : ratio < 10 ? 1 : 0);
}

// A long key wraps at its dots.
const breakable = (name) => name.split(/(?=\.)/).flatMap((part) => [html("wbr"), part]);

const factList = (facts) =>
  html(
    "dl",
    {},
    facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );

// Shows the first few of what may be thousands of items, and the rest on request.
function growing(parent, items, draw, firstCount) {
  fill(parent, {}, items.slice(0, firstCount).map(draw));
  if (items.length <= firstCount) return null;
  const click = (event) => {
    fill(parent, {}, items.slice(firstCount).map(draw));
    event.target.remove();
  };
  return html("button", { class: "more", click }, `Show all ${items.length}`);
}
