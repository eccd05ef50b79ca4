// The steps, sorted by any column and filtered by any word.
{
  const createBar = (step) => {
    const fraction = formatPercent(step.seconds / (slowestStep.seconds || 1), 1);
    const fill = `linear-gradient(90deg, ${getKernelColor(step.kernel)} ${fraction}, var(--line) ${fraction})`;
    return createHtml("i", { class: "bar", style: `background: ${fill}` });
  };
  const defineColumn = (heading, key, renderCell = (step) => [key(step)]) => ({
    heading,
    key,
    renderCell,
  });
  const columns = [
    defineColumn("Step", (step) => step.id),
    defineColumn(
      "Time",
      (step) => step.seconds,
      (step) => [formatDuration(step.seconds)],
    ),
    defineColumn(
      "Share",
      (step) => step.share,
      (step) => [formatPercent(step.share, 1), createBar(step)],
    ),
    defineColumn(
      "Peak",
      (step) => step.share_of_peak ?? -1,
      (step) => [formatPercent(step.share_of_peak)],
    ),
    defineColumn(
      "Mul-adds",
      (step) => step.multiply_adds,
      (step) => [step.multiply_adds ? formatCount(step.multiply_adds) : ""],
    ),
    defineColumn(
      "Kernel",
      (step) => step.kernel,
      (step) => [createSwatch(step.kernel), step.kernel],
    ),
    defineColumn("Output", (step) => step.outputs[0] ?? ""),
    defineColumn("Layer", (step) => step.label),
  ];
  const isNumber = ({ key }) => steps.length > 0 && typeof key(steps[0]) === "number";
  const getCellAttributes = (column) => (isNumber(column) ? { class: "number" } : {});
  const table = getElement("steps");
  const rows = steps.map((step) => {
    const cells = columns.map((column) =>
      createHtml("td", getCellAttributes(column), ...column.renderCell(step)),
    );
    return createHtml("tr", { "data-step": step.id, tabindex: 0 }, ...cells);
  });

  // The first click sorts measurements in descending order, and names and ids in ascending order.
  function sortBy(column) {
    const previousOrder = column.cell.ariaSort;
    const descending = previousOrder
      ? previousOrder === "ascending"
      : isNumber(column) && column !== columns[0];
    for (const { cell } of columns) cell.ariaSort = null;
    column.cell.ariaSort = descending ? "descending" : "ascending";
    const collator = new Intl.Collator(undefined, { numeric: true });
    const compare = isNumber(column) ? (a, b) => a - b : collator.compare;
    const sign = descending ? -1 : 1;
    const order = [...steps].sort((a, b) => sign * compare(column.key(a), column.key(b)));
    for (const step of order) table.tBodies[0].append(rows[step.id]);
    table.parentElement.scrollTop = 0;
  }

  for (const column of columns) {
    column.cell = createHtml(
      "th",
      getCellAttributes(column),
      createHtml("button", {}, column.heading),
    );
    column.cell.addEventListener("click", () => sortBy(column));
  }
  table.tHead.append(createHtml("tr", {}, ...columns.map(({ cell }) => cell)));
  sortBy(columns[1]);

  getElement("filter").addEventListener("input", ({ target }) => {
    for (const step of steps) {
      const words = [step.backend, step.kernel, ...step.ops, ...step.layers].join(" ");
      rows[step.id].hidden = !words.toLowerCase().includes(target.value.trim().toLowerCase());
    }
  });
}
