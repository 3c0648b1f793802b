// The arrow keys move between cases from anywhere on the page that has no use of its own for them.

const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

// The cell that a key leads to, if any.
function cellAfterKey(event) {
  const move = MOVES[event.key];
  const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (!move || modified || event.defaultPrevented) return;
  if (event.target.closest("input, select, pre")) return;
  const from = event.target.closest("#grid a") ?? byId("grid").querySelector("[aria-current]");
  if (!from) return;
  event.preventDefault();
  let slot = from.parentNode;
  do {
    slot = byId("grid").rows[slot.parentNode.rowIndex + move[0]]?.cells[slot.cellIndex + move[1]];
  } while (slot && !slot.querySelector("a"));
  return slot?.firstChild;
}

function startArrowKeys(onMove) {
  document.addEventListener("keydown", (event) => {
    const link = cellAfterKey(event);
    if (!link) return;
    link.focus();
    // A walk through the map is one step in the browser's history.
    history.replaceState(null, "", link.hash);
    onMove();
  });
}
