// Transcript scores over time, with the lines between which people's labels tend to fall.

const score = (value) => (value === null ? "" : value.toFixed(2));
const SERIES = [["upper_line", "deviation", "upper and lower deviation"], ["lower_line", "deviation"],
  ["adjusted_mean", "adjusted", "adjusted to people's labels"], ["auto_mean", "judge", "judge's mean"]];

function trendFigure({ name, trend, error_band: band }, days) {
  return figure(`${name} by ${data.quality.by}. The table below has the figures.`, (width) => {
    const [first, last] = [Date.parse(days[0]), Date.parse(days.at(-1))];
    const x = (day) => 18 + (last > first ? (Date.parse(day) - first) / (last - first) : 0.5) * (width - 24);
    const y = (value) => 8 + (5 - value) * 27;
    const series = SERIES.filter(([key]) => trend[0][key] !== null && (key !== "adjusted_mean" || band !== null));
    return [140,
      [1, 2, 3, 4, 5].map((value) => [line("grid", 14, y(value), width, y(value)), text("tick", 0, y(value) + 4, `${value}`)]),
      series.map(([key, kind]) => svg("path", { class: `series ${kind}`, d: trend.length > 1
        ? `M${trend.map((point) => `${x(point.start)} ${y(point[key])}`).join("L")}`
        : `M${x(trend[0].start) - 12} ${y(trend[0][key])}h24` })),
      trend.map((point) => svg("circle", { class: "point", cx: x(point.start), cy: y(point.auto_mean), r: 2.5 },
        svg("title", {}, `${point.start}: ${score(point.auto_mean)} over ${count(point.calls, "call")}`))),
      text("tick", 14, 134, days[0]), last > first && text("tick", width, 134, days.at(-1), "end")];
  });
}

function trendCard(metric, days) {
  const { estimate } = metric;
  const figures = [[score(metric.auto_mean), "judge"], metric.error_band !== null && [score(metric.adjusted_mean), "adjusted"],
    estimate && [score(estimate[0]), `estimate, ${score(estimate[1])} to ${score(estimate[2])}`]];
  return h("div", { class: "card" }, h("h3", {}, metric.name),
    h("p", { class: "muted" }, `${count(metric.calls, "call")}, ${number(metric.labelled)} labelled`),
    keyFigures(figures.filter(Boolean)), trendFigure(metric, days),
    h("details", { class: "events" }, h("summary", {}, "Figures as a table"),
      table(["From", "Calls", "Judge", "Adjusted", "Lower", "Upper"], metric.trend.map((point) => [point.start,
        number(point.calls), ...["auto_mean", "adjusted_mean", "lower_line", "upper_line"].map((key) => score(point[key]))]))));
}

function qualitySection({ metrics, notes, since, until, by }) {
  const days = metrics.flatMap((metric) => metric.trend.map((point) => point.start)).sort();
  const remarks = new Map();
  for (const metric of metrics) {
    for (const words of [metric.unadjusted_because, ...metric.notes].filter(Boolean)) {
      remarks.set(words, [...(remarks.get(words) ?? []), metric.name]);
    }
  }
  const legend = SERIES.filter((series) => series[2]).reverse().map(([, kind, words]) =>
    h("span", {}, svg("svg", { width: 24, height: 8, "aria-hidden": "true" }, line(`series ${kind}`, 0, 4, 24, 4)), words));
  return section("quality", "Transcript quality", h("p", { class: "legend muted" }, legend),
    h("div", { class: "trends" }, metrics.map((metric) => trendCard(metric, days))),
    [`Every call scored from ${since} to ${until}, by ${by}. A score never changes a gate.`, ...notes].map(note),
    [...remarks].map(([words, names]) => note(`${names.length < metrics.length ? names.join(", ") : "Every metric"}: ${words}`)));
}
