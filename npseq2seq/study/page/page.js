// Steps through the output. Everything is in the page already: this only shows and marks it.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const steps = all(".step");
const stagesPerStep = all("li", steps[0]).length;
const last = steps.length * stagesPerStep - 1;
let position = 0; // counts equations, through all the steps

const stepOf = (at) => Math.floor(at / stagesPerStep);
const stageOf = (at) => at % stagesPerStep;

function mark(name, value) {
  for (const element of all(`[data-${name}]`)) {
    if (Number(element.dataset[name]) === value) element.setAttribute("aria-current", "step");
    else element.removeAttribute("aria-current");
  }
}

function show(wanted) {
  position = Math.max(0, Math.min(last, wanted));
  const step = stepOf(position);
  steps.forEach((element, index) => (element.hidden = index !== step));
  mark("step", step);
  mark("stage", stageOf(position));
  one("#back").setAttribute("aria-disabled", position === 0);
  one("#forward").setAttribute("aria-disabled", position === last);

  const words = one("#words");
  const word = words.children[step];
  words.scrollLeft = word.offsetLeft - (words.clientWidth - word.offsetWidth) / 2;
  const equation = currentStage().querySelector(".math").getAttribute("aria-label");
  one("#status").textContent = `${steps[step].querySelector("h3").textContent}. ${equation}`;
}

const currentStage = () => all("li", steps[stepOf(position)])[stageOf(position)];

function moveByEquation(change) {
  show(position + change);
  currentStage().scrollIntoView({ block: "nearest" });
}

function goToStep(step) {
  if (step >= 0 && step < steps.length) show(step * stagesPerStep + stageOf(position));
}

one("#back").addEventListener("click", () => moveByEquation(-1));
one("#forward").addEventListener("click", () => moveByEquation(1));

document.addEventListener("click", ({ target }) => {
  const step = target.closest("[data-step]");
  const stage = target.closest("[data-stage]");
  if (step) goToStep(Number(step.dataset.step));
  if (stage) show(stepOf(position) * stagesPerStep + Number(stage.dataset.stage));
});

document.addEventListener("keydown", (event) => {
  const change = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const map = event.target.closest(".scroll"); // a wide map needs these keys to scroll
  if (!change || event.altKey || event.ctrlKey || event.metaKey) return;
  if (map && map.scrollWidth > map.clientWidth) return;
  event.preventDefault();
  if (event.shiftKey) goToStep(stepOf(position) + change);
  else moveByEquation(change);
});

document.body.classList.add("stepping");
one("nav").hidden = one("#keys").hidden = false;
show(0);
