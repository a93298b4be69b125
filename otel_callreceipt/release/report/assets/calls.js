// The list of calls, worst first, with its filters. A call's details are built when it is opened.

const PAGE = 25;
const STATUSES = { p: "pass", f: "fail", u: "unknown", s: "skipped" };
const SEVERITIES = ["critical", "error", "warning", "info"];

const gateTitle = (name) => data.gates.find((gate) => gate.name === name)?.title ?? "End of call";
const unbreak = (words) => words.replace(" ", "\u00a0");
const spaced = (reason) => reason.replaceAll("_", " ");
const field = (id) => document.getElementById(id);
const calls = data.calls.map(([id, trace, at, labels, verdict, severity, statuses, findings, chart]) =>
  ({ id, trace, at, labels: data.labels[labels], verdict, severity, statuses, findings, chart }));

function matching() {
  const [gate, reason, severity] = ["gate", "reason", "severity"].map((id) => field(id).value);
  const words = field("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = ([name, , why]) => (!gate || gate === name) && (!reason || reason === why);
  return calls.filter((call) =>
    (!(gate || reason) || call.findings.some(fits)) && (!severity || call.severity === severity) &&
    words.every((word) => [call.id, call.trace, call.verdict, ...call.labels].join(" ").toLowerCase().includes(word)));
}

function filterBy(values) {
  for (const id of ["gate", "reason", "severity", "search"]) field(id).value = values[id] ?? "";
  showCalls();
}

function showCalls() {
  const found = matching();
  const list = field("list");
  list.replaceChildren();
  const showMore = () => {
    const rows = found.slice(list.children.length, list.children.length + PAGE).map(callRow);
    list.append(...rows);
    const rest = found.length - list.children.length;
    Object.assign(field("more"), { hidden: !rest, textContent: `Show ${Math.min(rest, PAGE)} more of ${number(rest)}` });
    return rows[0];
  };
  field("more").onclick = () => showMore().firstChild.focus();
  const first = showMore();
  if (found.length === 1) first.open = true;
  field("found").textContent = found.length === calls.length ? `${count(calls.length, "call")}, worst first`
    : `${number(found.length)} of ${count(calls.length, "call")}`;
  field("none").hidden = found.length > 0;
}

function callRow(call) {
  const sentences = new Set(call.findings.map(([, , , sentence]) => sentence.replace(/(?<=\d) ms|\(turn /g, unbreak)));
  const row = h("details", { class: "call" }, h("summary", {},
    h("span", { class: "who" }, h("code", {}, call.id.slice(0, 12)), h("span", { class: "muted" }, call.labels.join(" · "))),
    h("span", { class: "marks" }, data.gates.map((gate, index) => {
      const status = STATUSES[call.statuses[index]];
      return icon(status, `${gate.title}: ${status}`);
    })),
    h("span", { class: "what" }, [...sentences].map((sentence) => h("span", {}, sentence)),
      call.verdict === "healthy" && h("span", { class: "muted" }, "Healthy")),
    h("span", { class: `severity ${call.severity}` }, call.severity)));
  row.addEventListener("toggle", () => {
    if (row.children.length === 1) row.append(callDetails(call));
    drawFigures();
  });
  return row;
}

function callDetails(call) {
  const reasons = [...new Set(call.findings.map(([, , reason]) => reason))].join(", ");
  const facts = [["Verdict", h("code", {}, call.verdict)], ["Reason", reasons && h("code", {}, reasons)],
    ["Call", h("code", {}, call.id)],
    ["Last event", call.at && `${new Date(call.at * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`]];
  // Honeycomb looks for a trace only within a window of time.
  const parts = { trace: call.trace, window: call.at ? `&trace_start_ts=${call.at - 86400}&trace_end_ts=${call.at + 3600}` : "" };
  const links = call.trace && data.links.map(([name, pattern]) => h("a",
    { href: pattern.replace(/\{(trace|window)\}/g, (_, part) => parts[part]), target: "_blank" }, `Open in ${name}`));
  return h("div", { class: "details" },
    callTimeline(call),
    h("div", { class: "facts" },
      facts.map(([name, value]) => value && h("span", {}, h("span", { class: "muted" }, `${name} `), value)), links));
}

function callTimeline({ id, chart }) {
  if (chart === null) {
    return h("p", { class: "empty" }, "The timeline is not available: the source has this call's receipt, but not the spans behind it.");
  }
  if (chart === 0) {
    return h("p", { class: "empty" }, "This timeline was left out to keep the file small. If the source has its spans, run ",
      h("code", {}, `callreceipt replay --from otlp SOURCE --call ${id.slice(0, 12)} --timeline`));
  }
  const [marks, , views] = chart;
  const events = h("details", { class: "events" }, h("summary", {}, "Events as a table"));
  events.addEventListener("toggle", () => events.append(table(["Lane", "Event", "At", "For"],
    marks.map(([lane, start, stop, label]) => [lane, label, clock(start), stop > start && ms(stop - start)]))), { once: true });
  return [views.map((view, index) => [
    index > 0 && h("h3", {}, `Close-up, ${clock(view[0])} to ${clock(view[1])}`), timeline(chart, view, !index)]), events];
}

function callsSection() {
  const tally = (keysOf) => {
    const counts = new Map();
    for (const call of calls) for (const key of new Set(keysOf(call))) counts.set(key, (counts.get(key) ?? 0) + 1);
    return counts;
  };
  const choose = (id, label, counts, keys, name = (key) => key) => select(id, label,
    [["", "Any"], ...keys.filter((key) => counts.has(key)).map((key) => [key, `${name(key)} (${number(counts.get(key))})`])],
    showCalls);
  const reasons = tally((call) => call.findings.map(([, , reason]) => reason));
  return section("calls", "Calls", h("p", { id: "found", class: "muted", role: "status" }),
    data.leftOut.length > 0 && h("div", { class: "left-out" }, data.leftOut.map(note)),
    h("div", { class: "filters", role: "search" },
      choose("gate", "Gate that did not pass", tally((call) => call.findings.map(([gate]) => gate)),
        [...data.gates.map((gate) => gate.name), "terminal"], gateTitle),
      choose("reason", "Reason", reasons, [...reasons.keys()].sort((a, b) => reasons.get(b) - reasons.get(a)), spaced),
      choose("severity", "Severity", tally((call) => [call.severity]), SEVERITIES),
      h("div", { class: "field" }, h("label", { for: "search" }, "Id, workflow, tag or verdict"),
        h("input", { id: "search", type: "search", oninput: showCalls }))),
    h("div", { class: "card calls" },
      h("div", { class: "columns", "aria-hidden": "true" }, h("span", {}, "Call"),
        h("span", { class: "marks" }, data.gates.map((gate) => h("span", {}, gate.short))),
        h("span", {}, "What happened"), h("span", { class: "severity" }, "Severity")),
      h("div", { id: "list" }),
      h("p", { id: "none", class: "empty" }, "No call matches. ",
        h("button", { class: "link", onclick: () => { filterBy({}); field("search").focus(); } }, "Clear the filters")),
      h("button", { id: "more" })),
    h("p", { class: "note legend" }, Object.values(STATUSES).map((status) =>
      h("span", {}, icon(status), status, { unknown: ": evidence is missing", skipped: ": nothing to judge" }[status]))));
}
