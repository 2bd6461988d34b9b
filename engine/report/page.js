const MAX_LOG_AGE_SECONDS = 3600; // after that, an unfinished run counts as stopped

// The controls' state is kept in the URL's fragment, so that it survives a reload.
const state = new URLSearchParams(location.hash.slice(1));

function saveState(key, value) {
  state.set(key, value);
  location.replace(`#${state}`);
}

function initializeSlider(slider) {
  const steps = JSON.parse(slider.dataset.steps);
  const formatStep = (step) => `Step ${Number(step).toLocaleString("en-US")}`;

  // Each run shows its last grid up to the selected step, or else its first one.
  function showFrames() {
    const step = steps[slider.valueAsNumber];
    document.querySelector("#slider output").textContent = formatStep(step);
    for (const grid of document.querySelectorAll(".grid")) {
      const frames = [...grid.querySelectorAll(".frame")];
      const shown = frames.findLast((frame) => Number(frame.dataset.step) <= step) ?? frames[0];
      for (const frame of frames) frame.hidden = frame !== shown;
      grid.querySelector("output")?.replaceChildren(formatStep(shown.dataset.step));
    }
  }

  const savedIndex = steps.findLastIndex((step) => step <= Number(state.get("step")));
  if (savedIndex >= 0) slider.value = savedIndex;
  slider.addEventListener("input", () => {
    saveState("step", slider.value === slider.max ? "latest" : steps[slider.valueAsNumber]);
    showFrames();
  });
  showFrames();
}

function initializeDetails(details) {
  details.open = state.get("details") === "true";
  details.addEventListener("toggle", () => saveState("details", details.open));
}

function initializeRefresh(label) {
  label.hidden = Date.now() / 1000 - Number(label.dataset.lastLogTime) > MAX_LOG_AGE_SECONDS;
  if (label.hidden) return;
  setInterval(() => {
    const isInteracting = document.querySelector("input:active") || getSelection().type === "Range";
    if (label.control.checked && !isInteracting) location.reload();
  }, 1000 * Number(label.dataset.interval));
}

document.querySelectorAll("#slider input").forEach(initializeSlider);
document.querySelectorAll("details").forEach(initializeDetails);
document.querySelectorAll("#refresh").forEach(initializeRefresh);
