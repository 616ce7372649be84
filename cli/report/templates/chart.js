// The chart of each request's size. Pointing at a step gives its size, and only picking it changes the command.

const SIGNS = {
  fold: "m0-5l5 5l-5 5l-5-5z",
  prune: "m0-4a4 4 0 1 1-.01 0z",
  failed: "m-4-4l8 8m0-8l-8 8",
  imported: "m0-5l5 5l-5 5l-5-5z",
  rewind: "m4-5v10l-9-5z",
};
const chart = byId("chart");
let picked = 0, scale = null, cursor = null, hint = null;

function draw(tag, attributes, text = "") {
  const made = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return chart.appendChild(made);
}

function ticks(most, wanted) {
  const rough = Math.max(most / wanted, 1), unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  return Array.from({ length: Math.floor(most / gap) + 1 }, (_, index) => index * gap);
}

function drawChart() {
  const { width, height } = chart.getBoundingClientRect();
  const last = steps.at(-1), left = 46, right = width - (last.window ? 56 : 20), top = 26, bottom = height - 28;
  const sizes = [...steps.map((step) => Math.max(step.tokens, step.window)), ...data.shrinks.flatMap((s) => s.sizes)];
  const most = sizes.reduce((a, b) => Math.max(a, b), 1);
  const pitch = (right - left) / steps.length;
  const edge = (index) => left + index * pitch, y = (tokens) => bottom - (tokens / most) * (bottom - top);
  scale = { left, pitch, top, bottom, y };
  chart.replaceChildren();

  for (const tokens of ticks(most, 6)) {
    draw("path", { class: "grid", d: `M${left} ${y(tokens)}H${right}` });
    draw("text", { x: left - 7, y: y(tokens) + 4, "text-anchor": "end" }, short(tokens));
  }
  for (const step of ticks(steps.length, width / 90)) {
    const x = step ? edge(step - 0.5) : left - 18;
    draw("text", { x, y: bottom + 18, "text-anchor": "middle" }, step ? number(step) : "step");
  }

  // Steps that share a pixel are drawn as one, at their highest, so that no peak is lost.
  const stride = Math.ceil(1 / pitch);
  function outline(key, gaps) {
    let path = "", down = false;
    for (let index = 0; index < steps.length; index += stride) {
      const tokens = Math.max(...steps.slice(index, index + stride).map((step) => step[key]));
      const end = edge(Math.min(index + stride, steps.length));
      if (tokens || !gaps) path += down ? `V${y(tokens)}H${end}` : `M${edge(index)} ${y(tokens)}H${end}`;
      down = tokens > 0 || !gaps;
    }
    return path;
  }
  draw("path", { class: "area size", d: `${outline("tokens")}V${bottom}H${left}z` });
  draw("path", { class: "area cached", d: `${outline("cached")}V${bottom}H${left}z` });
  let labelled = -Infinity;
  for (const key of ["window", "high", "soft", "low"]) {
    draw("path", { class: key === "window" ? "window" : "water", d: outline(key, true) });
    if (!last[key]) continue;
    labelled = Math.max(y(last[key]) + 4, labelled + 11);
    draw("text", { x: right + 6, y: labelled }, key);
  }
  draw("path", { class: "trace size", d: outline("tokens") });

  const drawn = {};
  for (const { kind, step, sizes: [before, after], seq } of data.shrinks) {
    const x = edge(step);
    if (x - drawn[kind] < 8) continue;
    drawn[kind] = x;
    if (before) draw("path", { class: `drop ${kind}`, d: `M${x} ${y(before)}V${y(after)}m-3-5l3 5l3-5` });
    draw("path", { class: `sign ${kind}`, d: `M${x} ${top - 13}${SIGNS[kind]}`, "data-target": `#shrink-${seq}` });
  }
  cursor = draw("path", { class: "cursor" });
  hint = draw("text", { class: "hint", y: top + 14 });
  pick(picked);
}

function describe(index) {
  const step = steps[index];
  return [
    `Step ${number(index + 1)}: ${step.estimated ? "about " : ""}${number(step.tokens)} tokens`,
    step.window && `${Math.round((100 * step.tokens) / step.window)}% of the window`,
    step.cached && `${number(step.cached)} from cache`,
    events[step.seq - 1].takenBack && "later taken back",
  ].filter(Boolean).join(", ");
}

const withinSteps = (index) => Math.min(Math.max(index, 0), steps.length - 1);

function pick(index) {
  picked = withinSteps(index);
  const step = steps[picked], x = scale.left + (picked + 0.5) * scale.pitch;
  cursor.setAttribute("d", `M${x} ${scale.bottom}V${scale.y(step.tokens)}a3 3 0 1 1 .01 0`);
  byId("readout").textContent = describe(picked);
  byId("reply").href = `#event-${step.seq}`;
  byId("command").textContent = step.asked ? data.command.join(step.asked) : "";
  Object.assign(byId("copy"), { hidden: !step.asked, textContent: "Copy" });
  chart.setAttribute("aria-valuenow", picked + 1);
  chart.setAttribute("aria-valuetext", describe(picked));
}

function startChart() {
  picked = steps.reduce((best, step, index) => (step.tokens > steps[best].tokens ? index : best), 0);
  drawChart();
  addEventListener("resize", drawChart);
  const across = (event) => event.clientX - chart.getBoundingClientRect().x;
  const stepAt = (event) => withinSteps(Math.floor((across(event) - scale.left) / scale.pitch));
  chart.onpointermove = (event) => {
    hint.textContent = describe(stepAt(event));
    const width = hint.getComputedTextLength(), most = chart.getBoundingClientRect().width - width - 4;
    hint.setAttribute("x", Math.max(Math.min(across(event) - width / 2, most), 4));
  };
  chart.onpointerleave = () => (hint.textContent = "");
  chart.onclick = (event) => (event.target.dataset.target ? visit(event.target.dataset.target) : pick(stepAt(event)));
  chart.onkeydown = (event) => {
    const leap = Math.ceil(steps.length / 20), all = steps.length;
    const move = { ArrowLeft: -1, ArrowRight: 1, PageDown: -leap, PageUp: leap, Home: -all, End: all }[event.key];
    if (move) pick(picked + move);
    else if (event.key === "Enter") visit(`#event-${steps[picked].seq}`);
    else return;
    event.preventDefault();
  };
  byId("copy").onclick = async () => {
    getSelection().selectAllChildren(byId("command"));
    const copied = await navigator.clipboard?.writeText(byId("command").textContent).then(() => true, () => false);
    byId("copy").textContent = copied ? "Copied" : "Selected";
  };
}
