// The decision, the five gates and the baseline, and the page put together.

const RULES_SHOWN = 6;

function decisionCard({ status, word, detail, rules, notes }) {
  const list = (some) => h("ul", { class: "rules" }, some.map((rule) =>
    h("li", {}, icon(rule.status, { pass: "holds", fail: "broken", unknown: "open" }[rule.status]),
      h("code", {}, rule.rule), h("div", {}, rule.text,
        rule.calls.length > 0 && h("details", { class: "events" }, h("summary", {}, "Which calls"),
          rule.calls.map((call) => h("p", {}, h("code", {}, call))))))));
  const shown = status === "pass" ? 0 : rules.length > RULES_SHOWN + 1 ? RULES_SHOWN : rules.length;
  return h("div", { class: `card decision ${status}` },
    h("div", {}, h("h1", {}, icon(status), word), detail.map((part) => h("p", {}, part))),
    h("div", {}, list(rules.slice(0, shown)),
      shown < rules.length && h("details", { class: "events" },
        h("summary", {}, shown ? count(rules.length - shown, "more rule") : `The ${count(rules.length, "rule")} that were checked`),
        list(rules.slice(shown))),
      notes.map(note)));
}

function gateCard({ name, title, question, status, advisory, counts, rate, interval, reasons }) {
  const judged = counts.pass + counts.fail + counts.unknown;
  const state = { pass: "its rules hold", fail: "a rule is broken", unknown: "a rule is open", skipped: "decides nothing" };
  const show = (reason) => () => {
    filterBy({ gate: name, reason });
    field("calls").scrollIntoView();
    field("calls-title").focus({ preventScroll: true });
  };
  return h("div", { class: "card gate", id: `gate-${name}` },
    h("h2", {}, advisory ? `${title} (advisory)` : title, icon(status, state[status])),
    h("p", { class: "muted" }, question),
    h("p", { class: "rate" }, judged ? [h("b", {}, percent(rate)), " passed"] : "Nothing to judge"),
    h("div", { class: "share" }, (judged ? ["pass", "fail", "unknown"] : ["skipped"]).map((kind) =>
      counts[kind] > 0 && h("span", { class: kind, style: { flexGrow: counts[kind] } }))),
    h("div", { class: "tally" },
      judged > 0 && [h("p", {}, `${number(counts.pass)} of ${count(judged, "call")}`),
        h("p", { class: "muted" }, `interval ${interval.map(percent).join("–").replace("%", "")}`)]),
    h("ul", {}, reasons.map(([reason, kind, total, meaning]) => h("li", {},
      h("button", { onclick: show(reason), title: meaning },
        icon(kind, kind), h("span", { class: "link" }, spaced(reason)), number(total)))),
      counts.skipped > 0 && h("li", { class: "muted" },
        h("div", {}, icon("skipped"), h("span", {}, "skipped"), number(counts.skipped)))));
}

function baselineRow({ measure, unit, baseline, current, p_value: chance, regressed, group }) {
  const [subject, ...rest] = measure.split(" ");
  const name = { response_ms: "Response time", stop_ms: "Stop time", calls: "Calls" }[subject] ?? gateTitle(subject);
  const value = (figure) => (figure === null ? "none" : unit === "ms" ? ms(figure) : percent(figure));
  const result = current === null ? [icon("unknown"), "Vanished"] : h("span", { class: "muted" }, "Not clearly worse");
  return [[name, " ", h("span", { class: "muted" }, rest.join(" "), group && ` for ${group}`)],
    regressed ? [icon("fail"), h("b", {}, "Regressed")] : result,
    value(baseline), value(current), chance < 0.001 ? "<0.001" : chance.toPrecision(2)];
}

function baselineSection({ calls: total, rows }) {
  return section("baseline", "Against the baseline", h("p", { class: "muted" }, `${count(total, "call")} in the baseline`),
    rows.length > 0 && h("div", { class: "card" }, table(["Measure", "Result", "Baseline", "Now", "p"], rows.map(baselineRow))),
    note("A regression must be both statistically clear and large. A time here is that of the typical call's own turns."));
}

const sections = [["Times", timesSection()], ["Baseline", data.baseline && baselineSection(data.baseline)],
  ["Calls", callsSection()], ["Quality", data.quality && qualitySection(data.quality)]]
  .filter(([, node]) => node && calls.length);

document.querySelector("main").replaceChildren(
  svg("svg", { class: "patterns", "aria-hidden": "true" },
    svg("pattern", { id: "stripes", width: 4, height: 4, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      rect("", 0, 0, 2.6, 4))),
  h("header", {}, h("p", {}, h("b", {}, "Call receipts"), h("span", { class: "muted" }, data.scope.map((part) => ` · ${part}`))),
    h("nav", { "aria-label": "Sections" }, sections.map(([name, node]) => h("a", { href: `#${node.id}` }, name)))),
  decisionCard(data.decision),
  h("div", { class: "gates" }, data.gates.map(gateCard)),
  note(`Each gate stands alone: there is no overall score. Intervals are at ${percent(data.confidence)} confidence.`),
  ...sections.map(([, node]) => node),
);
if (calls.length) {
  showCalls();
  field("list").firstChild.open = true;
}
drawFigures();
addEventListener("resize", drawFigures);
