"use strict";

const MOST_CARDS = 48;

// A model's text is only ever given to textContent, so that it stays text.
function element(tag, className, text, ...children) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  made.append(...children);
  return made;
}

const setOf = (response) => (response.held_out ? "held out" : "training");

function matches(response, wanted) {
  const within = (name) =>
    response[name] >= Number(wanted[`${name}-from`] || -Infinity) && response[name] <= Number(wanted[`${name}-to`] || Infinity);
  return (
    ["step", "reward", "tokens", "row"].every(within) &&
    ["", setOf(response)].includes(wanted.set) &&
    response.response.toLowerCase().includes(wanted.text.toLowerCase())
  );
}

function searchable(section) {
  const responses = JSON.parse(section.querySelector("script").textContent);
  const form = section.querySelector("form");

  function card(response) {
    const about = `step ${response.step}, ${response.tokens} tokens, ${setOf(response)} `;
    const row = element("button", "", `row ${response.row}`);
    Object.assign(row.dataset, { row: response.row, set: setOf(response) });
    const head = element("p", "", "", element("b", "", `Reward ${Number(response.reward.toPrecision(3))} `), element("span", "quiet", about), row);
    return element("div", "", "", head, element("div", "text", response.prompt), element("div", "text response", response.response));
  }

  function list() {
    const wanted = Object.fromEntries(new FormData(form));
    const found = responses.filter((response) => matches(response, wanted));
    const more = found.length > MOST_CARDS ? ` These are the first ${MOST_CARDS}.` : "";
    section.querySelector("output").textContent = found.length
      ? `Matches: ${found.length}, from step ${found[0].step} to step ${found.at(-1).step}.${more}`
      : "None on this page matches.";
    section.querySelector(".rollouts").replaceChildren(...found.slice(0, MOST_CARDS).map(card));
  }

  function only(values) {
    form.reset();
    for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
    list();
    form.scrollIntoView({ block: "center" });
  }

  form.addEventListener("input", list);
  form.elements.clear.addEventListener("click", () => only({}));
  section.addEventListener("click", ({ target: { dataset } }) => {
    if (dataset.row) only({ "row-from": dataset.row, "row-to": dataset.row, set: dataset.set });
  });
  section.closest("article").addEventListener("reward-point", ({ detail: near }) => {
    const { step } = responses.reduce((best, each) => (Math.abs(each.step - near) < Math.abs(best.step - near) ? each : best));
    only({ "step-from": step, "step-to": step });
  });
  list();
}

document.querySelectorAll(".responses").forEach(searchable);
