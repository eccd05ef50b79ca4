// Helpers for all views. Names come from the model file, so they are only ever inserted as text.

const getElement = (id) => document.getElementById(id);
const profile = JSON.parse(getElement("profile").textContent);
const steps = profile.steps;
const slowestStep = steps.reduce((a, b) => (b.seconds > a.seconds ? b : a), steps[0]);
const computeSum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const computeMax = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const computeMin = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

function configureElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes = {}, ...children) =>
  configureElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  configureElement(
    document.createElementNS(getElement("graph").namespaceURI, tag),
    attributes,
    children,
  );

function formatScaled(value, step, units) {
  if (value >= 999.5 && units.length > 1) return formatScaled(value / step, step, units.slice(1));
  const decimalCount = [9.995, 99.95].filter((threshold) => value < threshold).length;
  return `${value.toFixed(decimalCount)} ${units[0]}`;
}
const formatDuration = (seconds) => formatScaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
const formatCount = (n) =>
  n < 1000 ? n.toFixed(0) : formatScaled(n / 1000, 1000, ["k", "M", "G", "T"]);
const formatBytes = (n) =>
  n < 1024 ? `${n} B` : formatScaled(n / 1024, 1024, ["KiB", "MiB", "GiB"]);
const formatPercent = (share, digits = 0) =>
  share === null ? "" : `${(100 * share).toFixed(digits)}%`;

const PALETTE = ["#4470e0", "#e8872b", "#1fa187", "#c2529e", "#8662d9", "#2ba3cc", "#b09a1e"];
const kernelShares = new Map();
for (const step of steps) {
  kernelShares.set(step.kernel, (kernelShares.get(step.kernel) ?? 0) + step.share);
}
const kernels = [...kernelShares.keys()].sort((a, b) => kernelShares.get(b) - kernelShares.get(a));
const getKernelColor = (kernel) => PALETTE[kernels.indexOf(kernel)] ?? "#8a92a6";
const createSwatch = (kernel) =>
  createHtml("i", { class: "swatch", style: `background: ${getKernelColor(kernel)}` });

// All views share one selected step. The attribute `data-step` links an element to its step.
const selectionListeners = [];

function selectStep(step, { isInitial = false } = {}) {
  if (!step) return;
  for (const element of document.querySelectorAll(".selected"))
    element.classList.remove("selected");
  for (const element of document.querySelectorAll(`[data-step="${step.id}"]`)) {
    element.classList.add("selected");
    scrollToElement(element);
  }
  for (const listener of selectionListeners) listener(step, isInitial);
}

// Unlike `scrollIntoView`, this does not scroll the page itself.
function scrollToElement(element) {
  const scroller = element.closest(".scroller");
  if (!scroller || element.hidden) return;
  const box = element.getBoundingClientRect();
  const view = scroller.getBoundingClientRect();
  const headerHeight = scroller.querySelector("thead")?.offsetHeight ?? 0;
  if (box.top < view.top + headerHeight || box.bottom > view.bottom) {
    scroller.scrollTop += box.top - view.top - view.height / 2;
  }
  if (box.width < view.width && (box.left < view.left || box.right > view.right)) {
    scroller.scrollLeft += box.left - view.left - (view.width - box.width) / 2;
  }
}

function showTooltip(step, event) {
  const tooltip = getElement("tooltip");
  tooltip.hidden = !step;
  if (!step) return;
  const time = `${formatDuration(step.seconds)} · ${formatPercent(step.share, 1)}`;
  tooltip.textContent = `${step.id}  ${step.label}\n${step.kernel} · ${time}`;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
}

const getEventStep = (event) => steps[event.target.closest("[data-step]")?.dataset.step];
document.addEventListener("click", (event) => selectStep(getEventStep(event)));
document.addEventListener(
  "keydown",
  (event) => event.key === "Enter" && selectStep(getEventStep(event)),
);
for (const id of ["graph", "roofline"]) {
  getElement(id).addEventListener("pointermove", (event) =>
    showTooltip(getEventStep(event), event),
  );
  getElement(id).addEventListener("pointerleave", () => showTooltip(null));
}
