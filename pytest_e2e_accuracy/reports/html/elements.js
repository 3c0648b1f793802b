// Builds elements. Strings only ever become text nodes, never markup.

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
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const wordsOf = (query) => query.toLowerCase().split(/\s+/).filter(Boolean);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

const figure = (text) => text ?? "–";

const caseHash = (id) => `#${new URLSearchParams({ case: id })}`;
const caseLink = (id, text) => html("a", { href: caseHash(id) }, text);

const notice = (...content) => html("p", { class: "notice", role: "status" }, ...content);

const headRow = (names) =>
  html(
    "thead",
    {},
    html(
      "tr",
      {},
      names.map((name) => html("th", {}, name)),
    ),
  );

// A long key wraps at its dots.
const breakable = (name) => name.split(/(?=\.)/).flatMap((part) => [html("wbr"), part]);

const factList = (facts) =>
  html(
    "dl",
    {},
    facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );

// Shows the first few of what may be thousands of items, and the rest on request.
function growing(parent, items, draw, firstCount, say = (rest) => `${rest.length} more hidden.`) {
  fill(parent, {}, items.slice(0, firstCount).map(draw));
  const rest = items.slice(firstCount);
  if (rest.length === 0) return null;
  const click = (event) => {
    fill(parent, {}, rest.map(draw));
    event.target.parentNode.remove();
  };
  const button = html("button", { class: "more", click }, `Show all ${items.length}`);
  return html("p", { class: "controls rest" }, say(rest), button);
}
