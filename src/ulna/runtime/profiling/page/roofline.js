// Plots each step's throughput against its arithmetic intensity, below the machine's peak rates.
{
  const WIDTH = 900;
  const HEIGHT = 380;
  const LEFT = 56;
  const BOTTOM = 38;
  const MARGIN = 14;
  const plot = configureElement(getElement("roofline"), { viewBox: `0 0 ${WIDTH} ${HEIGHT}` }, []);
  const plottedSteps = steps.filter((step) => step.multiply_adds && step.bytes && step.seconds);
  const getIntensity = (step) => step.multiply_adds / step.bytes;
  const getThroughput = (step) => step.multiply_adds / step.seconds;
  const createLabel = (x, y, anchor, text) =>
    createSvg("text", { x, y, "text-anchor": anchor }, text);

  const peak = profile.peak;
  const roofs = [
    [false, "float32", peak?.float_multiply_adds],
    [true, "8-bit", peak?.integer_multiply_adds],
  ].filter(([integer]) => peak && plottedSteps.some((step) => step.integer === integer));

  function createLogScale(values, start, end) {
    const low = computeMin(values) / 2;
    const high = computeMax(values) * 2;
    const project = (value) =>
      start + ((end - start) * Math.log(value / low)) / Math.log(high / low);
    const ticks = [];
    for (let power = 10 ** Math.floor(Math.log10(low)); power <= high; power *= 10) {
      ticks.push(...[power, 3 * power].filter((tick) => low <= tick && tick <= high));
    }
    return { low, high, project, ticks };
  }

  function drawGrid(xScale, yScale) {
    for (const tick of xScale.ticks) {
      const x = xScale.project(tick);
      plot.append(createSvg("path", { class: "grid", d: `M${x} ${MARGIN} V${HEIGHT - BOTTOM}` }));
      plot.append(createLabel(x, HEIGHT - BOTTOM + 15, "middle", +tick.toPrecision(1)));
    }
    for (const tick of yScale.ticks) {
      const y = yScale.project(tick);
      plot.append(createSvg("path", { class: "grid", d: `M${LEFT} ${y} H${WIDTH - MARGIN}` }));
      plot.append(createLabel(LEFT - 6, y + 4, "end", formatCount(tick).replace(/\.0+/, "")));
    }
    plot.append(createLabel(WIDTH / 2, HEIGHT - 4, "middle", "multiply-adds per byte"));
    const yAxisLabel = createLabel(-HEIGHT / 2, 10, "middle", "multiply-adds per second");
    plot.append(configureElement(yAxisLabel, { transform: "rotate(-90)" }, []));
  }

  function drawRoofs(xScale, yScale) {
    const maxRate = computeMax(roofs.map(([, , rate]) => rate));
    const legendEntries = [];
    for (const [, name, rate] of roofs) {
      const x = xScale.project(rate / peak.cache_bytes);
      const y = yScale.project(rate);
      plot.append(createSvg("path", { class: "roof", d: `M${x} ${y} H${WIDTH - MARGIN}` }));
      legendEntries.push(["", `${name} peak, ${formatCount(rate)}MAC/s`]);
    }
    for (const [name, bytes] of [
      ["cache", peak.cache_bytes],
      ["memory", peak.memory_bytes],
    ]) {
      const ends = [Math.max(xScale.low, yScale.low / bytes), maxRate / bytes];
      const [[x, y], top] = ends.map((ratio) => [
        xScale.project(ratio),
        yScale.project(ratio * bytes),
      ]);
      plot.append(createSvg("path", { class: `roof ${name}`, d: `M${x} ${y} L${top}` }));
      legendEntries.push([name, `${name} bandwidth, ${formatCount(bytes)}B/s`]);
    }
    legendEntries.forEach(([className, text], index) => {
      const x = WIDTH - 235;
      const y = HEIGHT - BOTTOM - 16 * (legendEntries.length - index);
      const sample = className ? `M${x} ${y + 4} l22 -8` : `M${x} ${y} h22`;
      plot.append(
        createSvg("path", { class: `roof ${className}`, d: sample }),
        createLabel(x + 28, y + 4, "start", text),
      );
    });
  }

  if (plottedSteps.length) {
    const rates = roofs.map(([, , rate]) => rate);
    const ridges = rates.flatMap((rate) => [
      rate / peak.cache_bytes,
      (3 * rate) / peak.memory_bytes,
    ]);
    const xScale = createLogScale(
      [...plottedSteps.map(getIntensity), ...ridges],
      LEFT,
      WIDTH - MARGIN,
    );
    const yScale = createLogScale(
      [...plottedSteps.map(getThroughput), ...rates],
      HEIGHT - BOTTOM,
      MARGIN,
    );
    drawGrid(xScale, yScale);
    if (roofs.length) drawRoofs(xScale, yScale);
    for (const step of plottedSteps.sort((a, b) => b.seconds - a.seconds)) {
      const center = {
        cx: xScale.project(getIntensity(step)),
        cy: yScale.project(getThroughput(step)),
      };
      const r = 3 + 9 * Math.sqrt(step.seconds / slowestStep.seconds);
      plot.append(
        createSvg("circle", {
          ...center,
          r,
          fill: getKernelColor(step.kernel),
          "data-step": step.id,
        }),
      );
    }
  } else {
    plot.append(
      createLabel(WIDTH / 2, HEIGHT / 2, "middle", "No step of this model has multiply-adds."),
    );
  }
}
