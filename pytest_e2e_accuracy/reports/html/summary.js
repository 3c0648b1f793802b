// The summary of the cases that the filters leave, in the terminal's words.

function some(names, limit) {
  const more = names.length > limit ? ` and ${names.length - limit} more` : "";
  return names.slice(0, limit).join(", ") + more;
}

const variantName = (cell) => cell.variant || "none";
const namesIn = (entries, name) => unique(entries.map(({ cell }) => name(cell))).sort();
const textsIn = (entries) => unique(entries.flatMap((entry) => entry.texts));
const groupsOf = (entries) => [...grouped(entries, (entry) => entry.group).values()];
const caseCount = (entries) => unique(entries.map((entry) => entry.id)).length;

// Each makes a topic's lines or rows from its entries for the chosen cases.
const LAYOUTS = {
  whole: () => ({}),
  cases: (entries) => ({
    rows: entries.map(({ id, texts: [name, ...rest] }) => [caseLink(id, name), ...rest]),
  }),
  cause: (entries) => ({
    lines: [...entries.map(({ id }) => caseLink(id, `case: ${id}`)), ...entries[0].texts],
  }),
  categories: (entries) => ({
    lines: [...grouped(entries, ({ id }) => id.split("::")[0])].map(
      ([category, group]) =>
        `${category}: ${some(
          group.map(({ cell }) => cell.model),
          20,
        )}`,
    ),
  }),
  keys: (entries) => ({
    rows: groupsOf(entries)
      .sort((a, b) => (a[0].group < b[0].group ? -1 : 1))
      .map((group) => {
        const variants = some(namesIn(group, variantName), 3);
        const cases = group.length + (variants === "none" ? "" : ` (${variants})`);
        return [group[0].group, cases, some(textsIn(group), 2)];
      }),
  }),
  shared: (entries, { header }) => ({
    rows: groupsOf(entries).map((group) => {
      const [text, ...alike] = textsIn(group);
      return [
        String(caseCount(group)),
        some(
          namesIn(group, (cell) => cell.model),
          3,
        ),
        ...(header.includes("variants") ? [some(namesIn(group, variantName), 3)] : []),
        text + (alike.length > 0 ? ` (and ${alike.length} more like it)` : ""),
      ];
    }),
  }),
  variants: (entries, topic, cells) => ({
    rows: [...grouped(cells, (cell) => cell.variant)]
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .map(([, group]) => [
        variantName(group[0]),
        `${count(group.length, "case")}: ${tally(group)}`,
      ]),
  }),
};

function topicSection(topic, cells) {
  const entries = topic.entries.filter(({ cell }) => cells.has(cell));
  const applies = entries.length > 0 || topic.entries.length === 0;
  const made = applies ? LAYOUTS[topic.layout](entries, topic, [...cells]) : { rows: [] };
  const [lines, rows] = [[...topic.lines, ...(made.lines ?? [])], made.rows ?? topic.rows];
  if (lines.length + rows.length === 0) return null;
  const drawRow = (row) =>
    html(
      "tr",
      {},
      row.map((text, at) => html("td", { "data-label": topic.header[at] }, text)),
    );
  const [list, body] = [html("ul"), html("tbody")];
  return html(
    "section",
    {},
    html("h3", {}, topic.title.join(count(caseCount(entries), "case"))),
    lines.length > 0 && list,
    growing(list, lines, (line) => html("li", {}, line), 30),
    rows.length > 0 && html("table", {}, headRow(topic.header), body),
    growing(body, rows, drawRow, 15),
  );
}

function summaryPane(index, cells) {
  const narrowed = cells.length < index.cells.length;
  const chosen = new Set(cells);
  return [
    html("h2", {}, "Summary", narrowed && ` of ${count(cells.length, "matching case")}`),
    cells.length > 0 &&
      html("p", { class: "quiet" }, "Pick a case in the heat map to see every key's error."),
    ...index.topics.map((topic) => topicSection(topic, chosen)),
    environmentPane(index.machines[0], true),
  ];
}
