// The pane of one case.

const bullets = (lines) =>
  lines.length > 0 &&
  html(
    "ul",
    {},
    lines.map((line) => html("li", {}, line)),
  );

function environmentPane(facts, open) {
  if (facts.length === 0) return null;
  const isPackage = ([name]) => name.startsWith("packages.");
  const packages = facts
    .filter(isPackage)
    .map(([name, value]) => [name.slice("packages.".length), value]);
  return html(
    "details",
    open ? { open: "" } : {},
    html("summary", {}, "Environment"),
    factList(facts.filter((fact) => !isPackage(fact))),
    packages.length > 0 && html("details", {}, html("summary", {}, "Packages"), factList(packages)),
  );
}

function attemptPane(attempt, names) {
  const keys = keysOf(attempt.keys, names);
  const parts = [html("p", { class: "verdict" }, attempt.verdict), bullets(attempt.remarks)];
  if (attempt.places.length > 0) {
    const list = html("ul", { class: "places" });
    const rest = growing(list, attempt.places, (place) => html("li", {}, place), 5);
    parts.push(html("h3", {}, "Wrong in"), list, rest);
  }
  if (keys.length > 0) {
    const plot = plotKeys(keys, attempt.runs);
    parts.push(plot.node, ...keyTable(keys, attempt.runs, plot.point));
  }
  for (const [label, text] of attempt.texts)
    parts.push(html("h3", {}, label), html("pre", {}, text));
  return [
    ...parts,
    html("details", {}, html("summary", {}, "How it ran"), factList(attempt.facts)),
  ];
}

function reproducePane(command) {
  const text = html("pre", { class: "command" }, command);
  const click = async (event) => {
    getSelection().selectAllChildren(text);
    const copied = await navigator.clipboard?.writeText(command).then(
      () => true,
      () => false,
    );
    event.target.textContent = copied ? "Copied" : "Selected: press Ctrl+C";
  };
  return [html("h3", {}, "Reproduce", html("button", { click }, "Copy")), text];
}

function casePane(cell, row, index) {
  const back = html("a", { href: "#", class: "back" }, "Summary");
  const badge = html("span", { class: `badge ${cell.outcome}` }, outcomeLabel(cell.outcome));
  if (cell.outcome === "lost") {
    return [
      back,
      html("h2", {}, cell.id, badge),
      html("p", {}, "It was selected, and never finished."),
    ];
  }
  const details = row.cases[cell.id];
  const holder = html("div");
  const tabs = details.attempts.map((attempt, number) =>
    html(
      "button",
      { click: () => show(number) },
      `${number + 1}: ${attempt.status}, seed ${attempt.seed}`,
    ),
  );
  const show = (number) => {
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", at === number));
    replaceContent(holder, ...attemptPane(details.attempts[number], row.names));
  };
  // Of a flaky pass, the attempt to look at is the one that failed.
  const firstFailed = details.attempts.findIndex((attempt) => attempt.status !== "pass");
  show(cell.outcome === "flaky" ? Math.max(firstFailed, 0) : details.decisive);
  const causes = details.triage.filter(([label]) => label === "cause");
  const settings = Object.entries(details.settings).map((pair) => pair.join(" "));
  return [
    back,
    html("h2", {}, details.title, badge),
    html("p", { class: "quiet" }, [cell.suite, ...settings].join(", ")),
    bullets([...details.remarks, ...causes.map(([, cause]) => `Triage: ${cause}`)]),
    tabs.length > 1 && html("p", { class: "controls attempts" }, "Attempt", tabs),
    holder,
    ...(details.triage.length > 0 ? [html("h3", {}, "Triage"), factList(details.triage)] : []),
    ...reproducePane(details.reproduce),
    environmentPane(index.machines[cell.machine], false),
  ];
}
