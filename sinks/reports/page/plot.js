// Draws lines on a canvas. A line has `xs`, `ys`, perhaps `smooth`, a `pen`, a `best` and `marks`.

const MARKS = {
  resume: ["▶", "resume"], killed: ["✖", "kill"], failed: ["!", "failure"], stall: ["‖", "stall"],
  rollback: ["◀", "roll-back"], fork: ["Y", "fork"], other: ["◆", "command or change"],
};
const markOf = (kind) => (Object.hasOwn(MARKS, kind) ? MARKS[kind] : MARKS.other);

// An exponential mean, which starts unbiased and passes over NaN. The server has the same rule.
function smoothed(values, weight) {
  let [sum, share] = [0, 0];
  return values.map((value) => {
    [sum, share] = [sum * weight, share * weight];
    if (!Number.isFinite(value)) return value;
    [sum, share] = [sum + value, share + 1];
    return sum / share;
  });
}

function stroke(context, xs, ys, frame) {
  context.beginPath();
  const down = ys.map(frame.y);
  down.forEach((y, n) => {
    if (!Number.isFinite(y)) return;
    const x = frame.x(xs[n]);
    if (Number.isFinite(down[n - 1])) return context.lineTo(x, y);
    context.moveTo(x, y);
    if (!Number.isFinite(down[n + 1])) context.arc(x, y, 1.5, 0, 7);
  });
  context.stroke();
}

// Marks that would overprint stand side by side, as long as they stay near their step.
function drawMarks(context, lines, frame) {
  const marks = lines.flatMap((line) => line.marks.map((mark) => ({ ...mark, pen: line.pen, x: frame.x(mark.x) })));
  let free = frame.left + 4;
  for (const { x, kind, pen } of marks.filter((mark) => mark.x >= frame.left - 20).sort((a, b) => a.x - b.x)) {
    [context.fillStyle, context.globalAlpha] = [pen.colour, 0.25];
    if (lines.length < 4) context.fillRect(x - 0.5, frame.top, 1, frame.bottom - frame.top);
    context.globalAlpha = 1;
    if (free > x + 36) continue;
    context.fillText(markOf(kind)[0], Math.max(x, free), 10);
    free = Math.max(x, free) + 12;
  }
}

function drawLine(context, line, frame, { isLit, strength, isCrowded }) {
  context.strokeStyle = context.fillStyle = line.pen.colour;
  context.lineJoin = "round";
  context.lineWidth = isLit ? 2.5 : isCrowded || line.xs.length > 600 ? 1 : 1.5;
  context.setLineDash(isCrowded ? [] : line.pen.dash);
  context.globalAlpha = strength * (line.smooth ? 0.18 : 1);
  stroke(context, line.xs, line.ys, frame);
  context.globalAlpha = strength;
  if (line.smooth) stroke(context, line.xs, line.smooth, frame);
  let free = -Infinity;
  line.ys.forEach((value, n) => {
    const [x, y] = [frame.x(line.xs[n]), frame.y(value)];
    if (line.isAdded) context.fillText("●", x, y + 4);
    const sign = !Number.isFinite(value) ? "×" : y < frame.top ? "▲" : y > frame.bottom ? "▼" : "";
    if (!sign || x < free) return;
    context.fillText(sign, x, sign === "▲" ? frame.top + 9 : frame.bottom - 2);
    free = x + 14;
  });
  if (line.best) context.fillText("★", frame.x(line.best[0]), frame.y(line.best[1]) + 4);
}

// Returns the frame, which turns values into pixels and back, or null if there is nothing to draw.
function plot(canvas, lines, { zoom, yZoom, log, lit, keepsOutliers }) {
  const [width, height, scale] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * scale, height * scale];
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  context.font = "12px system-ui, sans-serif";
  const [bent, unbent] = log ? [Math.log10, (y) => 10 ** y] : [(y) => y, (y) => y];
  const across = zoom ?? widened(lines.reduce((range, line) => extent(line.xs, range), NOTHING), 0.015);
  const inView = lines.map((line) => visible(line, across).map(bent).filter(Number.isFinite));
  const all = inView.flat();
  if (!all.length) return null;

  const isZoomed = yZoom?.map(bent).every(Number.isFinite);
  // A run's validation may well lie far above its training, so there each line is judged by itself.
  const groups = page.run ? inView.map((values) => [values]) : [inView];
  const scaled = isZoomed || keepsOutliers || log ? all : groups.flatMap(withoutOutliers);
  const up = isZoomed ? yZoom.map(bent) : widened(extent(scaled), 0.06);
  const yTicks = (log ? logTicks : ticks)(...up, height / 42);
  const left = 8 + Math.max(0, ...yTicks.map((each) => context.measureText(brief(each, 8)).width));
  const [right, top, bottom] = [width - 6, 14, height - 20];
  const frame = {
    across, left, top, bottom,
    outliers: all.filter((y) => !isZoomed && (y < up[0] || y > up[1])).length,
    x: (x) => left + ((x - across[0]) / (across[1] - across[0])) * (right - left),
    // A canvas drops a line to a point that is very far off.
    y: (y) => (Number.isFinite(bent(y)) ? clamp(bottom - ((bent(y) - up[0]) / (up[1] - up[0])) * (bottom - top), -1e5, 1e5) : NaN),
    place: (pixel) => across[0] + ((pixel - left) / (right - left)) * (across[1] - across[0]),
    value: (pixel) => unbent(up[0] + ((bottom - pixel) / (bottom - top)) * (up[1] - up[0])),
  };
  context.fillStyle = getComputedStyle(byId("key")).color;
  context.strokeStyle = getComputedStyle(canvas.parentNode).borderTopColor;
  context.textAlign = "right";
  for (const tick of yTicks) {
    context.fillText(brief(tick, 8), left - 5, frame.y(tick) + 4);
    stroke(context, across, [tick, tick], frame);
  }
  context.textAlign = "center";
  const unit = view.get("x") === "time" ? [3600, 60, 1].find((each) => across[1] - across[0] > 2 * each) ?? 1 : 1;
  const room = Math.max(context.measureText(axisText(Math.round(across[1]))).width * 1.3 + 20, 65);
  for (const tick of ticks(...across, (right - left) / room, unit).filter((each) => view.get("x") || Number.isInteger(each))) {
    const half = context.measureText(axisText(tick)).width / 2;
    context.fillText(axisText(tick), Math.min(frame.x(tick), width - half), height - 4);
  }
  drawMarks(context, lines, frame);

  context.beginPath();
  context.rect(left, top, right - left + 6, bottom - top + 1);
  context.clip();
  const isLit = (line) => line.run.name === lit;
  const dims = lines.some(isLit);
  // Beyond this the pens repeat in any case, and thick or dashed lines would take seconds to draw.
  const isCrowded = lines.length > COLOURS.length * DASHES.length;
  for (const line of [...lines.filter((each) => !isLit(each)), ...lines.filter(isLit)]) {
    drawLine(context, line, frame, { isLit: isLit(line), strength: dims && !isLit(line) ? 0.15 : 1, isCrowded });
  }
  return frame;
}
