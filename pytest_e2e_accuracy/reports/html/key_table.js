// An attempt's keys and their figures, as a table.

const VERDICT_SIGNS = { fail: "✕", unchecked: "◇", pass: "" };
const VERDICT_WORDS = { fail: "failing", unchecked: "unchecked", pass: "passing" };
// The table starts with every failure, unless they would bury what comes after it.
const KEY_ROWS = { usual: 8, most: 25 };

const FIGURES_EXPLAINED =
  "Errors are relative to float64. A key fails above its limit. Its resolution is the smallest " +
  "error of the whole tensor that would have failed, so a smaller fault can pass unseen.";

// The keys arrive as columns.
const keysOf = ({ name, ...columns }, names) =>
  name.map((number, at) => {
    const key = { at, name: names[number] };
    for (const column in columns) key[column] = columns[column][at];
    return key;
  });

function hiddenKeys(keys) {
  const byVerdict = grouped(keys, (key) => key.verdict);
  const parts = Object.entries(VERDICT_WORDS)
    .filter(([verdict]) => byVerdict.has(verdict))
    .map(([verdict, word]) => `${byVerdict.get(verdict).length} ${word}`);
  return `${count(keys.length, "more key")} hidden: ${parts.join(", ")}.`;
}

const keyHasWord = ({ name, remark, verdict }, word) =>
  [verdict, VERDICT_WORDS[verdict]].includes(word) ||
  `${name} ${remark}`.toLowerCase().includes(word);

function keyRow(key, point) {
  // Not on `pointerenter`, which also fires when a table is drawn under a resting mouse.
  const pick = () => point(key.at);
  const figures = [key.error, key.eager, key.allowed].map(figure);
  return html(
    "tr",
    { class: key.verdict, pointermove: pick, click: pick },
    html("td", { title: key.verdict }, VERDICT_SIGNS[key.verdict]),
    html("td", {}, breakable(key.name), key.remark && html("div", { class: "quiet" }, key.remark)),
    [...figures, key.multiple, figure(key.resolution)].map((text) => html("td", {}, text)),
  );
}

function keyTable(keys, runs, point) {
  const holder = html("div");
  const search = html("input", {
    type: "search",
    placeholder: "Filter keys",
    "aria-label": "Filter keys",
  });
  const order = html(
    "select",
    { "aria-label": "Order of keys" },
    ["worst first", "model order"].map((text) => html("option", {}, text)),
  );
  const draw = () => {
    const words = wordsOf(search.value);
    const shown = keys.filter((key) => words.every((word) => keyHasWord(key, word)));
    if (shown.length === 0) return replaceContent(holder, notice("No key matches."));
    if (order.selectedIndex === 0) shown.sort((a, b) => a.rank - b.rank);
    const failures = shown.filter((key) => key.verdict === "fail").length;
    const body = html("tbody");
    const firstCount = Math.max(KEY_ROWS.usual, failures <= KEY_ROWS.most ? failures : 0);
    const more = growing(body, shown, (key) => keyRow(key, point), firstCount, hiddenKeys);
    const head = headRow([
      "",
      "key",
      runs.judged,
      runs.yardstick,
      "limit",
      "× limit",
      "resolution",
    ]);
    replaceContent(holder, html("table", { class: "keys" }, head, body), more);
  };
  search.addEventListener("input", draw);
  order.addEventListener("change", draw);
  draw();
  return [
    html("p", { class: "controls" }, search, order),
    holder,
    html("p", { class: "quiet explanation" }, FIGURES_EXPLAINED),
  ];
}
