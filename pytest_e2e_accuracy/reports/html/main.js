// Starts the page. The address's fragment names the open case, so that a case can be linked to.

async function start() {
  const index = await unpack("index");
  const cellOfId = new Map(index.cells.map((cell) => [cell.id, cell]));
  const shard = index.shard && `shard ${index.shard.join("/")}`;
  const started = index.started && `started ${index.started}`;
  byId("settings").textContent = [index.settings, shard, started].filter(Boolean).join(", ");
  startHeatMap(index);

  const pane = byId("detail");
  const route = async () => {
    const hash = location.hash;
    const cell = cellOfId.get(new URLSearchParams(hash.slice(1)).get("case"));
    const row = cell && (await unpack(`row-${cell.row}`));
    if (location.hash !== hash) return; // Another case was picked meanwhile.
    for (const other of index.cells) other.link?.removeAttribute("aria-current");
    cell?.link?.setAttribute("aria-current", true);
    cell?.link?.scrollIntoView({ block: "nearest", inline: "nearest" });
    const width = Math.max(360, pane.clientWidth - 40);
    replaceContent(pane, cell ? casePane(cell, row, index, width) : summaryPane(index, cellOfId));
    pane.scrollTop = 0;
  };
  addEventListener("hashchange", route);
  await route();
}

start().catch((error) => {
  byId("detail").textContent =
    `This browser cannot show the report, or the file is damaged: ${error}`;
});
