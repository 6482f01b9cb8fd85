// Makes the buttons beside each slider move it. The other scripts listen to the slider alone.

for (const stepper of document.querySelectorAll(".stepper")) {
  const slider = /** @type {HTMLInputElement} */ (stepper.querySelector("input"));
  for (const button of stepper.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      slider.valueAsNumber += Number(button.dataset.delta);
      slider.dispatchEvent(new Event("input"));
    });
  }
}
