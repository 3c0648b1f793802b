// The grid of models by dtype and mode.

const outcomeRank = (cell) => OUTCOMES.indexOf(cell.outcome);
const worseCell = (a, b) =>
  outcomeRank(a) - outcomeRank(b) || (b.severity ?? 0) - (a.severity ?? 0);

function cellLink(cell) {
  const heat =
    cell.outcome === "passed" ? ` heat-${Math.min(3, Math.floor(cell.severity * 4))}` : "";
  const title = [cell.id, `${cell.status} (${outcomeName(cell.outcome)})`, cell.cause];
  return html(
    "a",
    {
      class: cell.outcome + heat,
      href: caseHash(cell.id),
      title: [...title, ...(cell.explanation ?? [])].filter(Boolean).join("\n"),
    },
    `${OUTCOME_SIGNS[cell.outcome]} ${cellText(cell)}${cell.unchecked ? "*" : ""}`,
    cell.sharpness && html("small", {}, cell.sharpness),
  );
}

function drawGrid(index, cells, byName) {
  const groups = axisValues(cells, "mode", index.modes).map((mode) => ({
    mode,
    dtypes: axisValues(
      cells.filter((cell) => cell.mode === mode),
      "dtype",
      index.dtypes,
    ),
  }));
  const columns = groups.flatMap(({ mode, dtypes }) => dtypes.map((dtype) => ({ mode, dtype })));
  const rows = grouped(byName ? cells : [...cells].sort(worseCell), (cell) => cell.row);
  const severalSuites = index.cells.some((cell) => cell.suite !== index.cells[0].suite);
  const drawRow = (row) => {
    const { model, suite, variant } = row[0];
    const extra = [variant, severalSuites && suite].filter(Boolean).join(", ");
    const name = html(
      "th",
      { scope: "row", title: model },
      model,
      extra && html("small", {}, extra),
    );
    const slots = columns.map(({ mode, dtype }) => {
      const cell = row.find((other) => other.mode === mode && other.dtype === dtype);
      return html("td", {}, cell && (cell.link ??= cellLink(cell)));
    });
    return html("tr", {}, name, slots);
  };
  const modeHeads = groups.map(({ mode, dtypes }) =>
    html("th", { colspan: dtypes.length, class: "mode" }, mode),
  );
  const head = html(
    "thead",
    {},
    html("tr", {}, html("td"), modeHeads),
    html(
      "tr",
      {},
      html("td"),
      columns.map(({ dtype }) => html("th", { scope: "col" }, dtype)),
    ),
  );
  replaceContent(byId("grid"), head, html("tbody", {}, [...rows.values()].map(drawRow)));
}

// A variant that does not apply would fill the map with rows of skips, so those must be asked for.
function withoutIdleRows(index, cells, openCell) {
  const busy = index.cells.filter((cell) => !cell.variant || cell.outcome !== "skipped");
  const rows = new Set(busy.map(({ row }) => row));
  if (!cells.some(({ row }) => rows.has(row))) return cells;
  return cells.filter(({ row }) => rows.has(row) || row === openCell?.row);
}

function drawMap(index, cells, filters, openCell) {
  const shown = filters.asksForSkips() ? cells : withoutIdleRows(index, cells, openCell);
  drawGrid(index, shown, byId("order").value === "name");
  const idle = cells.length - shown.length;
  byId("shown").textContent =
    `${shown.length} of ${count(index.cells.length, "case")} shown.` +
    (idle > 0 ? ` Press “skipped” for ${count(idle, "skipped variant")}.` : "");
  const why =
    index.cells.length === 0
      ? ["Nothing ran."]
      : ["No case matches. Keys that simply passed are not searched.", clearButton(filters)];
  replaceContent(byId("no-cases"), cells.length === 0 && notice(...why));
}
