// Starts the page. The address's fragment names the open case, so that a case can be linked to.

const linkedId = () => new URLSearchParams(location.hash.slice(1)).get("case");

function unknownCase(id, cells) {
  const model = id.split("::").at(-1);
  const alike = cells.filter((cell) => cell.model === model);
  const list = html("ul");
  return [
    notice(`This report has no case ${id}.`, alike.length > 0 && " It has these of that model:"),
    alike.length > 0 && list,
    growing(list, alike, (cell) => html("li", {}, caseLink(cell.id, cell.id)), 10),
  ];
}

// On a narrow screen the pane is under the map, where a change in it would go unseen.
function bringPaneIntoView() {
  const { top } = byId("detail").getBoundingClientRect();
  if (top < 0 || top > 0.6 * innerHeight) byId("detail").scrollIntoView();
}

async function start() {
  const index = await unpack("index");
  const cellOfId = new Map(index.cells.map((cell) => [cell.id, cell]));
  for (const { entries } of index.topics)
    for (const entry of entries) entry.cell = cellOfId.get(entry.id);
  const shard = index.shard && `shard ${index.shard.join("/")}`;
  const started = index.started && `started ${index.started}`;
  byId("settings").textContent = [index.settings, shard, started].filter(Boolean).join(", ");

  const pane = byId("detail");
  const wholeTally = byId("tally").textContent;
  const openCell = () => cellOfId.get(linkedId());
  const filters = startFilters(index, onFilter);
  const outside = notice("The search and filters leave this case out.", clearButton(filters));
  let cells = filters.apply();

  function showSelection() {
    const part = `${cells.length} of ${count(index.cells.length, "case")}`;
    byId("tally").textContent =
      cells.length === index.cells.length ? wholeTally : `${part}: ${tally(cells) || "no match"}`;
    drawMap(index, cells, filters, openCell());
  }

  function onFilter() {
    cells = filters.apply();
    const staysOpen = cells.includes(openCell());
    // Going back returns to the case that was closed.
    if (!staysOpen && linkedId()) history.pushState(null, "", "#");
    showSelection();
    if (staysOpen) outside.remove();
    else showPane();
    markOpenCell();
  }

  function markOpenCell() {
    for (const cell of index.cells) cell.link?.removeAttribute("aria-current");
    openCell()?.link?.setAttribute("aria-current", true);
  }

  async function showPane() {
    const [id, cell] = [linkedId(), openCell()];
    const row = cell && (await unpack(`row-${cell.row}`));
    if (linkedId() !== id) return; // Another case was picked meanwhile.
    if (cell) replaceContent(pane, !cells.includes(cell) && outside, casePane(cell, row, index));
    else replaceContent(pane, id && unknownCase(id, index.cells), summaryPane(index, cells));
    pane.scrollTop = 0;
  }

  async function followLink() {
    const cell = openCell();
    if (cell && !cell.link?.isConnected) showSelection();
    markOpenCell();
    // The arrow keys go on from the focused cell, which after Back would be the wrong one.
    if (cell && byId("grid").contains(document.activeElement)) cell.link?.focus();
    cell?.link?.scrollIntoView({ block: "nearest", inline: "nearest" });
    await showPane();
    if (linkedId()) bringPaneIntoView();
  }

  byId("order").addEventListener("change", showSelection);
  addEventListener("hashchange", followLink);
  startArrowKeys(() => {
    markOpenCell();
    showPane();
  });
  showSelection();
  await followLink();
}

start().catch((error) => {
  byId("detail").textContent =
    `This browser cannot show the report, or the file is damaged: ${error}`;
});
