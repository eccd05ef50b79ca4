// The model's summary metrics, and the details of the selected step.
{
  const inputs = Object.entries(profile.inputs).map(([name, type]) => `${name}: ${type}`);
  const backends = [...new Set(steps.map((step) => step.backend))];
  getElement("inputs").textContent = [...inputs, ...backends, `${profile.runs} runs`].join("  ·  ");

  const load = Object.entries(profile.load_seconds).sort((a, b) => b[1] - a[1]);
  const phases = load.map(([phase, seconds]) => `${phase} ${formatDuration(seconds)}`);
  const sumField = (field) => computeSum(steps.map((step) => step[field]));
  const metrics = [
    [
      "Latency",
      formatDuration(profile.latency),
      `on ${profile.threads} thread${profile.threads > 1 ? "s" : ""}`,
    ],
    ["Steps", steps.length, `which add up to ${formatDuration(sumField("seconds"))}`],
    [
      "Multiply-adds",
      formatCount(sumField("multiply_adds")),
      `on ${formatBytes(sumField("bytes"))} of tensors`,
    ],
    [
      "Share of peak",
      formatPercent(profile.share_of_peak) || "–",
      profile.peak?.target ?? "measured on cpu only",
    ],
    [
      "Load",
      formatDuration(computeSum(load.map(([, seconds]) => seconds))),
      phases.slice(0, 2).join(", "),
      phases,
    ],
  ];
  for (const [name, value, note, tooltipLines = []] of metrics) {
    const metric = createHtml(
      "dd",
      {},
      createHtml("strong", {}, value),
      createHtml("span", { class: "hint" }, note),
    );
    getElement("metrics").append(
      createHtml("div", { title: tooltipLines.join("\n") }, createHtml("dt", {}, name), metric),
    );
  }

  for (const kernel of kernels) {
    const share = createHtml("span", { class: "hint" }, formatPercent(kernelShares.get(kernel), 1));
    getElement("legend").append(createHtml("li", {}, createSwatch(kernel), `${kernel} `, share));
  }

  selectionListeners.push((step) => {
    const throughput = `${formatCount(step.multiply_adds / step.seconds)}MAC/s`;
    const rows = {
      Time: `${formatDuration(step.seconds)}, ${formatPercent(step.share, 1)} of the total`,
      Kernel: [step.backend, step.kernel, step.tile].filter(Boolean).join(" · "),
      "Fallback reason": step.reason,
      "Multiply-adds":
        step.multiply_adds &&
        step.seconds &&
        `${formatCount(step.multiply_adds)}, at ${throughput}`,
      "Share of peak": formatPercent(step.share_of_peak),
      Bytes: formatBytes(step.bytes),
      Layers: step.layers.map((name, index) => `${step.ops[index]}  ${name}`).join("\n"),
      Inputs: step.inputs.join("\n"),
      Outputs: step.outputs.join("\n"),
      Parameters: step.parameters.join("\n"),
    };
    const nonemptyRows = Object.entries(rows).filter(([, value]) => value);
    getElement("selected").textContent = `Step ${step.id}`;
    getElement("details").replaceChildren(
      ...nonemptyRows.flatMap(([name, value]) => [
        createHtml("dt", {}, name),
        createHtml("dd", {}, value),
      ]),
    );
  });
}
