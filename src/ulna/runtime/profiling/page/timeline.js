// One track per thread, drawn on a canvas, since a run can have many thousands of spans.
{
  const LEFT = 64;
  const TOP = 20;
  const TRACK_HEIGHT = profile.lanes.length > 8 ? 18 : 38;
  const canvas = getElement("timeline");
  const context = canvas.getContext("2d");
  const spans = profile.spans.map(([id, lane, start, end]) => ({
    step: steps[id],
    lane,
    start,
    end,
  }));
  const totalDuration = Math.max(computeMax(spans.map((span) => span.end)), 1e-9);
  let viewStart = 0;
  let viewDuration = totalDuration;
  let highlighted = null;
  let drag = null;

  const getPlotWidth = () => canvas.clientWidth - LEFT;
  const convertTimeToX = (time) => LEFT + ((time - viewStart) / viewDuration) * getPlotWidth();
  const convertXToTime = (x) => viewStart + ((x - LEFT) / getPlotWidth()) * viewDuration;

  function drawAxis() {
    const minInterval = (viewDuration * 110) / getPlotWidth();
    const power = 10 ** Math.floor(Math.log10(minInterval));
    const tickInterval = [1, 2, 5, 10]
      .map((factor) => factor * power)
      .find((x) => x >= minInterval);
    const [unit, name] = totalDuration < 1e-3 ? [1e-6, "µs"] : [1e-3, "ms"];
    context.fillStyle = getComputedStyle(canvas).color;
    for (
      let index = Math.ceil(viewStart / tickInterval);
      index * tickInterval <= viewStart + viewDuration;
      index++
    ) {
      context.fillRect(convertTimeToX(index * tickInterval), 2, 1, TOP - 4);
      context.fillText(
        `${+((index * tickInterval) / unit).toPrecision(8)} ${name}`,
        convertTimeToX(index * tickInterval) + 5,
        9,
      );
    }
    profile.lanes.forEach((lane, index) =>
      context.fillText(lane, 0, TOP + (index + 0.5) * TRACK_HEIGHT),
    );
  }

  function drawSpan({ step, lane, start, end }) {
    const left = Math.max(convertTimeToX(start), LEFT);
    const spanWidth = Math.min(convertTimeToX(end), canvas.clientWidth) - left;
    if (spanWidth < 0) return;
    const isDimmed = highlighted && step !== highlighted;
    context.globalAlpha = isDimmed ? 0.3 : 1;
    context.fillStyle = getKernelColor(step.kernel);
    context.fillRect(
      left,
      TOP + lane * TRACK_HEIGHT + 2,
      spanWidth > 3 ? spanWidth - 1 : spanWidth,
      TRACK_HEIGHT - 4,
    );
    if (spanWidth < 22) return;
    const canFit = (text) => context.measureText(text).width < spanWidth - 9;
    const text = [`${step.id}  ${step.label}`, `${step.id}  ${step.kernel}`, `${step.id}`].find(
      canFit,
    );
    context.globalAlpha = 1;
    context.fillStyle = isDimmed ? getComputedStyle(canvas).color : "#fff";
    context.fillText(text ?? "", left + 4, TOP + (lane + 0.5) * TRACK_HEIGHT);
  }

  function draw() {
    const height = TOP + profile.lanes.length * TRACK_HEIGHT;
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    context.textBaseline = "middle";
    drawAxis();
    spans.forEach(drawSpan);
  }

  function setView(start, newDuration) {
    viewDuration = newDuration;
    viewStart = Math.min(Math.max(start, 0), totalDuration - viewDuration);
    draw();
  }

  function zoom(factor, center = viewStart + viewDuration / 2) {
    const newDuration = Math.min(
      Math.max(viewDuration / factor, totalDuration / 1e5),
      totalDuration,
    );
    setView(center - ((center - viewStart) * newDuration) / viewDuration, newDuration);
  }

  function findStepAt(event) {
    const time = convertXToTime(event.offsetX);
    const lane = Math.floor((event.offsetY - TOP) / TRACK_HEIGHT);
    return spans.find((span) => span.lane === lane && span.start <= time && time <= span.end)?.step;
  }

  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 250), convertXToTime(event.offsetX));
  });
  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, viewStart };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drag)
      setView(
        drag.viewStart - ((event.clientX - drag.x) / getPlotWidth()) * viewDuration,
        viewDuration,
      );
    showTooltip(drag ? null : findStepAt(event), event);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (drag && Math.abs(event.clientX - drag.x) < 4) selectStep(findStepAt(event));
  });
  canvas.addEventListener("lostpointercapture", () => (drag = null));
  canvas.addEventListener("pointerleave", () => showTooltip(null));
  getElement("zoom-in").addEventListener("click", () => zoom(2));
  getElement("zoom-out").addEventListener("click", () => zoom(0.5));
  getElement("zoom-reset").addEventListener("click", () => {
    highlighted = null;
    setView(0, totalDuration);
  });
  addEventListener("resize", draw);

  selectionListeners.push((step, isInitial) => {
    highlighted = isInitial ? null : step;
    const stepSpans = spans.filter((span) => span.step === step);
    const isHidden =
      stepSpans.length &&
      stepSpans.every((span) => span.end < viewStart || span.start > viewStart + viewDuration);
    setView(isHidden ? stepSpans[0].start - viewDuration / 4 : viewStart, viewDuration);
  });
}
