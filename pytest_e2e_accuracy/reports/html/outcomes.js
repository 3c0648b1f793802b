// Outcomes and statuses in words. Every outcome has a sign as well as a colour.

// Worst first.
const OUTCOME_SIGNS = {
  failed: "✕",
  lost: "?",
  flaky: "↻",
  newly_passing: "↑",
  expected_failure: "≈",
  passed: "✓",
  skipped: "–",
};
const OUTCOMES = Object.keys(OUTCOME_SIGNS);
const TALLY_ORDER = [
  "passed",
  "flaky",
  "failed",
  "expected_failure",
  "newly_passing",
  "skipped",
  "lost",
];

const SHORT_STATUSES = {
  fail_accuracy: "wrong",
  fail_to_run: "error",
  eager_fail_to_run: "eager",
  eager_two_runs_differ: "noisy",
  model_fail_to_load: "load",
  not_compiled: "no graph",
  inconclusive: "unsure",
  skipped: "skip",
};

const outcomeName = (outcome) => outcome.replace("_", " ");
const outcomeLabel = (outcome) => `${OUTCOME_SIGNS[outcome]} ${outcomeName(outcome)}`;
const cellText = (cell) => cell.multiple || (SHORT_STATUSES[cell.status] ?? cell.status);

function tally(cells) {
  const byOutcome = grouped(cells, (cell) => cell.outcome);
  const say = (outcome) => {
    const [number, name] = [byOutcome.get(outcome).length, outcomeName(outcome)];
    return outcome === "expected_failure" ? count(number, name) : `${number} ${name}`;
  };
  return TALLY_ORDER.filter((outcome) => byOutcome.has(outcome))
    .map(say)
    .join(", ");
}
