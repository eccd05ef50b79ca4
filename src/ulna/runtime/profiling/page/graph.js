// A layered drawing of the graph of steps, in which color encodes time.
{
  const WIDTH = 116;
  const HEIGHT = 32;
  const GAP = 10;
  const RANK_STRIDE = 50;

  // A step is ranked below its producers, or directly above its first consumer if it has none.
  const ranks = [];
  for (const step of steps)
    ranks.push(Math.max(computeMax(step.sources.map((id) => ranks[id] + 1)), 0));
  const firstConsumerRanks = steps.map(() => Infinity);
  for (const step of steps) {
    for (const id of step.sources)
      firstConsumerRanks[id] = Math.min(firstConsumerRanks[id], ranks[step.id]);
  }
  for (const { id, sources } of steps) {
    if (!sources.length && firstConsumerRanks[id] < Infinity)
      ranks[id] = firstConsumerRanks[id] - 1;
  }

  // An edge that skips ranks has a narrow slot in each of them, which keeps it clear of the boxes.
  const rows = [];
  const addSlot = (rank, width, parents) => {
    const slot = { width, parents, x: 0, y: GAP + rank * RANK_STRIDE };
    (rows[rank] ??= []).push(slot);
    return slot;
  };
  const edgeSlots = [];
  const extendEdge = (id, rank) => {
    const chain = edgeSlots[id];
    while (ranks[id] + chain.length <= rank) {
      chain.push(addSlot(ranks[id] + chain.length, 0, [chain.at(-1)]));
    }
    return chain[rank - ranks[id]];
  };
  for (const { id, sources } of steps) {
    edgeSlots.push([
      addSlot(
        ranks[id],
        WIDTH,
        sources.map((source) => extendEdge(source, ranks[id] - 1)),
      ),
    ]);
  }

  // A row keeps the order of its parents, with its boxes centered.
  const computeMeanX = (slots) => computeSum(slots.map(({ x }) => x)) / (slots.length || 1);
  rows.forEach((row) => {
    row.sort((a, b) => computeMeanX(a.parents) - computeMeanX(b.parents) || b.width - a.width);
    let end = 0;
    for (const item of row) {
      item.x = end + item.width / 2;
      end += item.width + GAP;
    }
    const center = computeMeanX(row.filter((item) => item.width));
    for (const item of row) item.x -= center;
  });

  const graph = getElement("graph");
  const slots = rows.flat();
  for (const { x, y, width, parents } of slots) {
    for (const parent of parents) {
      const top = parent.y + HEIGHT;
      const middle = (top + y) / 2;
      const curve = `M${parent.x} ${top} C${parent.x} ${middle} ${x} ${middle} ${x} ${y}`;
      graph.append(createSvg("path", { d: width ? curve : `${curve} v${HEIGHT}` }));
    }
  }
  for (const step of steps) {
    const [{ x, y }] = edgeSlots[step.id];
    const heat = step.seconds / (slowestStep.seconds || 1);
    const fill = `hsl(${48 - 44 * heat} ${95 - 10 * heat}% ${93 - 44 * heat}%)`;
    const box = createSvg("rect", {
      x: x - WIDTH / 2,
      y,
      width: WIDTH,
      height: HEIGHT,
      rx: 6,
      fill,
    });
    const name = createSvg(
      "text",
      { x, y: y + 14, "font-weight": 600 },
      `${step.id} ${step.kernel}`.slice(0, 17),
    );
    const time = createSvg("text", { x, y: y + 26 }, formatDuration(step.seconds));
    graph.append(
      createSvg("g", { "data-step": step.id, class: heat > 0.8 ? "hot" : "" }, box, name, time),
    );
  }
  const halfWidth =
    Math.max(computeMax(slots.map(({ x, width }) => Math.abs(x) + width / 2)), 0) + GAP;
  const height = rows.length * RANK_STRIDE;
  configureElement(
    graph,
    { width: 2 * halfWidth, height, viewBox: `${-halfWidth} 0 ${2 * halfWidth} ${height}` },
    [],
  );
  graph.parentElement.scrollLeft = halfWidth - graph.parentElement.clientWidth / 2;
}
