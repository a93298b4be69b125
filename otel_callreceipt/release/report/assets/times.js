// Response and stop times against their limits: all calls, and under them each group on the same axis.

function histogram(measure, group, tall) {
  const label = `${measure.title}, ${group.name}: ${number(group.over)} of ${number(group.count)} over the limit`;
  return figure(label, (width) => {
    const [top, base] = tall ? [22, 122] : [2, 28];
    const { step } = measure;
    const bins = group.within.length;
    const x = (value) => Math.min(value / step / bins, 1) * width;
    const most = Math.max(...group.within.map((within, bin) => within + group.beyond[bin]));
    const size = (value) => value && Math.max((value / most) * (base - top), tall ? 2 : 1);
    const bars = group.within.map((within, bin) => {
      const [beyond, at, wide] = [group.beyond[bin], x(bin * step), x(step) - 1];
      const range = bin < bins - 1 ? `${number(bin * step)} to ${ms((bin + 1) * step)}` : `over ${ms(bin * step)}`;
      return svg("g", {}, svg("title", {}, `${range}: ${count(within + beyond, measure.noun)}`),
        within > 0 && rect("within", at, base - size(within), wide, size(within)),
        beyond > 0 && rect("beyond", at, base - size(within) - size(beyond), wide, size(beyond)));
    });
    const limits = group.limits.filter((limit) => limit < step * bins)
      .map((limit) => line("limit", x(limit) - 0.5, tall ? top - 5 : 0, x(limit) - 0.5, base));
    const shapes = [line("axis", 0, base + 0.5, width, base + 0.5), bars, limits];
    if (!tall) return [base + 1, shapes];

    const [least, greatest] = [group.limits[0], group.limits.at(-1)];
    if (group.limits.length) {
      const words = least === greatest ? `limit ${ms(least)}` : `limits ${number(least)} to ${ms(greatest)}`;
      const half = textWidth(words) * 0.55;
      shapes.push(text("name", Math.min(Math.max(x((least + greatest) / 2), half), width - half), 12, words, "middle"));
    }
    const last = group.within.at(-1) + group.beyond.at(-1) ? `over ${ms((bins - 1) * step)}` : ms(bins * step);
    const every = step * (width < 420 ? 10 : 5);
    for (let value = 0; x(value) < width - textWidth(last) - 28; value += every) {
      shapes.push(line("axis", x(value), base, x(value), base + 4),
        text("tick", x(value), base + 17, number(value), value ? "middle" : "start"));
    }
    return [base + 22, shapes, text("tick", width, base + 17, last, "end")];
  });
}

function groupRow(measure, group) {
  const over = group.count < 100 ? `${group.over} of ${group.count}` : `${percent(group.over / group.count)} of ${number(group.count)}`;
  const ownLimit = measure.all.limits.length > 1 ? ` ${group.limits.map(number).join(" or ")}\u00a0ms` : "";
  return h("div", { class: "group" },
    h("p", {}, h("b", {}, group.name),
      h("span", { class: "muted" }, `${over} over${ownLimit} · median ${ms(group.p50)} · p95 ${ms(group.p95)}`)),
    histogram(measure, group, false));
}

function timeCard(measure, grouping) {
  const { all, noun } = measure;
  const head = [h("h3", {}, measure.title, all && h("span", { class: "muted" }, ` · ${count(all.count, noun)}`)),
    h("p", { class: "muted" }, measure.meaning)];
  if (!all) return h("div", { class: "card" }, head, h("p", { class: "empty" }, `No ${noun} was measured.`));
  const { groups, omitted } = measure.groupings[grouping] ?? { groups: [] };
  return h("div", { class: "card" }, head,
    keyFigures([[percent(all.over / all.count), "over the limit"], [ms(all.p50), "median"], [ms(all.p95), "95th percentile"]]),
    histogram(measure, all, true),
    groups.map((group) => groupRow(measure, group)),
    omitted > 0 && note(`Left out: ${count(omitted, "more group")}, none with more over the limit.`));
}

function timesSection() {
  const cards = h("div", { class: "pair" });
  const show = (grouping) => cards.replaceChildren(...data.times.map((measure) => timeCard(measure, grouping)));
  const choice = data.groupings.length > 0 &&
    select("group", "Group by", data.groupings.map((name, index) => [index, name]), (event) => {
      show(event.target.value);
      drawFigures();
    });
  show(0);
  return section("times", "Times against their limits", choice, cards,
    data.times.some((measure) => measure.all?.over) &&
      note("Striped bars are over their limit. To choose limits from these calls, run `callreceipt calibrate`."),
    data.unclearCalls > 0 && note(`More may be over: for ${count(data.unclearCalls, "call")}, the source does not show ` +
      "which turns had a tool, so the higher of the two limits is assumed."),
    data.omittedGroupings > 0 && note(`Left out: ${count(data.omittedGroupings, "more tag")}.`));
}
