// One view of a call's chart. The marks, flags and views come from chart.py.

const BAR = 16;
const LABEL_ROW = 16;
const LABEL_ROWS = 3;
const REPEATS = 3;
const TONE_SHAPES = { good: "pass", bad: "fail", doubt: "unknown" };

function timeline([marks, flags], [from, to, step], whole) {
  const inView = (start, stop) => whole || (stop >= from && start <= to);
  const description = `Timeline from ${clock(from)} to ${clock(to)}. The table of events below has the same.`;
  return figure(description, (width) => {
    const left = 66;
    const x = (time) => left + Math.min(Math.max((time - from) / (to - from), 0), 1) * (width - left - 9);
    const shown = flags.filter(([, start, stop]) => inView(start, stop));
    const top = shown.length * 20 + 2;
    const lanes = [];
    let y = top;
    for (const lane of data.lanes) {
      const own = marks.filter(([name, start, stop]) => name === lane && inView(start, stop));
      const [rows, labels] = placeLabels(own, x, left, width, y + 8 + BAR, to);
      const layered = [...own].sort((a, b) => (b[4] === "plain") - (a[4] === "plain")); // no dot hides a result
      lanes.push(line("grid", 0, y, width, y), text("lane", 0, y + 20, lane),
        layered.map((mark) => drawMark(mark, x, y + 8)), labels);
      y += BAR + 14 + rows * LABEL_ROW;
    }
    const axis = [line("grid", 0, y, width, y)];
    const every = step * (x(from + step) - x(from) < 44 ? 2 : 1);
    for (let time = Math.ceil(from / every) * every; time <= to; time += every) {
      const label = every < 60000 ? clock(time, every % 1000 ? 1 : 0, to) : `${time / 60000} min`;
      const anchor = x(time) + textWidth(label) / 2 > width ? "end" : "middle";
      axis.push(line("grid faint", x(time), top, x(time), y + 4), text("tick", x(time), y + 17, label, anchor));
    }
    return [y + 22, axis, shown.map((flag, row) => drawFlag(flag, x, row * 20, y, width)), lanes];
  });
}

function drawMark([lane, start, stop, label, tone], x, y) {
  const hint = svg("title", {}, `${label}, ${clock(start)}${stop > start ? ` to ${clock(stop)}` : ""}`);
  if (stop > start) {
    const width = Math.max(x(stop) - x(start), 3);
    const named = lane === "caller" && width > textWidth(label) + 10;
    return [rect(`mark on-${lane} ${tone}`, x(start), y, width, BAR, hint),
      named && text(`inside ${tone}`, x(start) + 5, y + 12, label)];
  }
  if (tone === "plain") return svg("circle", { class: "moment", cx: x(start), cy: y + BAR / 2, r: 4 }, hint);
  return svg("g", {}, hint, fill(icon(TONE_SHAPES[tone]), { x: x(start) - 8, y, width: 16, height: 16 }, []));
}

// Each label takes the first row with room for it. One that finds none is left to its tooltip and the table.
function placeLabels(marks, x, left, width, y, to) {
  const rows = [];
  const labels = [];
  const worded = marks.filter(([lane, , , , tone]) => tone !== "plain" || !["caller", "assistant"].includes(lane));
  // From the right, so that the line down to a lower row passes beside the labels above it.
  worded.reverse().sort((a, b) => (a[4] === "plain") - (b[4] === "plain"));
  const uses = new Map();
  for (const [lane, start, stop, label, tone] of worded) {
    uses.set(label, (uses.get(label) ?? 0) + 1);
    if (tone === "plain" && uses.get(label) > REPEATS) continue;
    // The call lane's bars are the other times over a limit, and the first label speaks for the rest.
    if (lane === "call" && stop > start && marks.find((mark) => mark[3] === label)[1] < start) continue;
    const words = start > to ? `${label}, later` : label;
    const size = textWidth(words);
    const from = Math.min(x(start) - (stop > start ? 0 : 4), width - size);
    const row = [...rows, []].findIndex((taken) => taken.every(([a, b]) => from > b + 10 || from + size < a - 10));
    if (row >= LABEL_ROWS || from < 0) continue;
    (rows[row] ??= []).push([from, from + size]);
    if (row) labels.unshift(line("axis", x(start), y - 3, x(start), y + 2 + row * LABEL_ROW));
    labels.push(text("label", from, y + 13 + row * LABEL_ROW, words));
  }
  return [rows.length, labels];
}

function drawFlag([gate, start, stop, failed, partial], x, y, bottom, width) {
  const status = failed ? "fail" : "unknown";
  const measured = stop > start && gate !== "tool_effect";
  const words = `${gateTitle(gate)} ${failed ? "failed" : "unknown"}${measured ? `: ${partial ? "last wait " : ""}${ms(stop - start)}` : ""}`;
  const [from, to, size] = [x(start), x(stop), textWidth(words) * 1.1];
  return svg("g", { class: `flag ${status}` },
    rect("band", from, y + 17, to - from, bottom - y - 17),
    svg("path", { class: "edge", d: `M${from} ${bottom}V${y + 17}H${to}V${bottom}` }),
    text("name", Math.max(Math.min((from + to - size) / 2, width - size), 0), y + 12, words));
}
