"use strict";

// The buttons are listed, since Plotly's default set has one that uploads the chart.
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  typesetMath: false,
  doubleClick: "reset",
  modeBarButtons: [["toImage"]],
};

function theme() {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const axis = { gridcolor: colour("grid"), linecolor: colour("rule"), zeroline: false, ticklabelstandoff: 5 };
  return {
    layout: {
      font: { family: style.fontFamily, size: 11.5, color: colour("quiet") },
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      margin: { l: 58, r: 14, t: 30, b: 28 },
      xaxis: { ...axis, showgrid: false, showline: true, spikethickness: 1, spikecolor: colour("quiet") },
      yaxis: { ...axis, fixedrange: true, automargin: true, nticks: 6 },
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1.02, yanchor: "bottom", traceorder: "normal" },
      hoverlabel: {
        align: "left",
        namelength: -1,
        bgcolor: colour("card"),
        bordercolor: colour("rule"),
        font: { family: style.fontFamily, size: 12, color: colour("ink") },
      },
      modebar: { orientation: "v", bgcolor: "rgba(0,0,0,0)", color: colour("rule"), activecolor: colour("quiet") },
    },
  };
}

function zoomTogether(chart) {
  chart.on("plotly_relayout", () => {
    const range = chart.layout.xaxis.range;
    for (const other of chart.closest("[data-clock], article").querySelectorAll(".over-time.js-plotly-plot")) {
      // Unlike relayout, update fires no event of this kind, so the charts don't answer each other for ever.
      if (String(other.layout.xaxis.range) !== String(range)) Plotly.update(other, {}, { "xaxis.range": [...range] });
    }
  });
}

// A run's charts are stored against time. `axis` says where on the clock its steps ended.
function stepAt(axis, x) {
  const after = axis.x.findIndex((each) => each >= x);
  if (after < 1) return axis.step.at(after);
  const share = (x - axis.x[after - 1]) / (axis.x[after] - axis.x[after - 1]);
  return Math.round(axis.step[after - 1] + share * (axis.step[after] - axis.step[after - 1]));
}

function turnToSteps({ data, layout }, axis) {
  for (const trace of data) trace.x = trace.x.map((x) => stepAt(axis, x));
  for (const shape of layout.shapes ?? []) shape.x0 = shape.x1 = stepAt(axis, shape.x0);
  for (const flag of layout.annotations ?? []) if (flag.xref !== "paper") flag.x = stepAt(axis, flag.x);
  Object.assign(layout.xaxis, { range: [0, 1.01 * axis.step.at(-1)], ticksuffix: "", tickprefix: "step ", hoverformat: "d" });
}

async function draw(chart) {
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  const overTime = chart.classList.contains("over-time");
  const choice = overTime && chart.closest("article").querySelector(".axis");
  const axis = choice && JSON.parse(choice.querySelector("script").textContent);
  const bySteps = choice && choice.querySelector("select").value === "steps";
  if (bySteps) turnToSteps(figure, axis);
  await Plotly.newPlot(chart, figure.data, { ...figure.layout, template: theme() }, CONFIG);
  if (overTime) zoomTogether(chart);
  if (axis && chart.dataset.name === "Reward") {
    const tell = (step) => chart.dispatchEvent(new CustomEvent("reward-point", { bubbles: true, detail: step }));
    chart.on("plotly_click", ({ points: [{ x }] }) => tell(bySteps ? x : stepAt(axis, x)));
  }
}

// A hidden chart has no width, so each tab is drawn when it is shown.
function show() {
  const articles = [...document.querySelectorAll("article")];
  const shown = articles.find((article) => `#${article.id}` === location.hash) ?? articles[0];
  for (const article of articles) article.hidden = article !== shown;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${shown.id}` ? "page" : null;
  shown.querySelectorAll(".chart").forEach(draw);
}

addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
});
for (const select of document.querySelectorAll(".axis select")) select.addEventListener("change", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
show();
