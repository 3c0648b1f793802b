// The search, the outcome buttons and the menus, which together choose the page's cases.

const AXES = ["suite", "variant", "dtype", "mode", "status"];

// Known values come in their usual order, and any others after them.
function axisValues(cells, axis, usual = []) {
  const present = unique(cells.map((cell) => cell[axis])).sort();
  return unique([...usual.filter((value) => present.includes(value)), ...present]);
}

// Each case is found by what its cell, its pane and the summary say of it.
function searchTexts(index) {
  const parts = new Map(
    index.cells.map((cell) => [
      cell,
      [cell.id, cell.outcome, outcomeName(cell.outcome), cell.status, cellText(cell), cell.words],
    ]),
  );
  for (const { title, entries } of index.topics)
    for (const { cell, texts } of entries) parts.get(cell).push(title, texts);
  return new Map([...parts].map(([cell, texts]) => [cell, texts.flat().join("\n").toLowerCase()]));
}

function searcher(index) {
  let texts;
  return (query) => {
    const words = wordsOf(query);
    if (words.length === 0) return index.cells;
    // Alone, an outcome's name means that outcome, and not each remark that uses the word.
    const outcome = words.join("_");
    if (index.cells.some((cell) => cell.outcome === outcome))
      return index.cells.filter(
        (cell) => cell.outcome === outcome || cell.id.toLowerCase().includes(outcome),
      );
    texts ??= searchTexts(index);
    return index.cells.filter((cell) => words.every((word) => texts.get(cell).includes(word)));
  };
}

function axisMenus(index, change) {
  return AXES.flatMap((axis) => {
    const values = axisValues(index.cells, axis, index[`${axis}s`]);
    if (values.length < 2) return [];
    const options = [`any ${axis}`, ...values].map((value) => html("option", {}, value || "none"));
    const node = html("select", { id: axis, "aria-label": axis, change }, options);
    const allows = (cell) =>
      node.selectedIndex === 0 || cell[axis] === values[node.selectedIndex - 1];
    return [{ node, allows }];
  });
}

const clearButton = (filters) =>
  html("button", { click: filters.clear }, "Clear the search and filters");

// Calls `onChange` when the reader changes a filter. `apply` then gives the cases that are left.
function startFilters(index, onChange) {
  const search = searcher(index);
  const menus = axisMenus(index, onChange);
  const pressed = new Set();
  const buttons = axisValues(index.cells, "outcome", OUTCOMES).map((outcome) => {
    const click = () => {
      if (!pressed.delete(outcome)) pressed.add(outcome);
      onChange();
    };
    return { outcome, node: html("button", { class: outcome, click }) };
  });
  byId("outcomes").append(...buttons.map(({ node }) => node));
  byId("axes").append(...menus.map(({ node }) => node));
  byId("search").addEventListener("input", onChange);

  const apply = () => {
    const found = search(byId("search").value).filter((cell) =>
      menus.every(({ allows }) => allows(cell)),
    );
    // A button counts what it would show, so the other buttons do not narrow it.
    const byOutcome = grouped(found, (cell) => cell.outcome);
    for (const { outcome, node } of buttons) {
      node.textContent = `${outcomeLabel(outcome)} ${byOutcome.get(outcome)?.length ?? 0}`;
      node.setAttribute("aria-pressed", pressed.has(outcome));
      node.toggleAttribute("data-empty", !byOutcome.has(outcome));
    }
    return found.filter((cell) => pressed.size === 0 || pressed.has(cell.outcome));
  };
  const clear = () => {
    byId("search").value = "";
    pressed.clear();
    for (const { node } of menus) node.selectedIndex = 0;
    onChange();
  };
  const asksForSkips = () => pressed.has("skipped") || byId("variant")?.selectedIndex > 0;
  return { apply, clear, asksForSkips };
}
