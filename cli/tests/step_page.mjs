// Usage: node step_page.mjs PAGE EXPECTED_TEXT
// Opens a page of `stillpoint visualize` at a desktop's and a phone's width, and steps each slider to its end.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

// Unlike `import`, `require` searches NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");
const [pagePath, expectedText] = process.argv.slice(2);

// Runs in the page. Returns the number of positions that it has visited.
function stepToEnd(stepper) {
  const slider = stepper.querySelector("input");
  for (let position = slider.valueAsNumber; position < Number(slider.max); position++) {
    stepper.querySelector('[data-delta="1"]').click();
    if (slider.valueAsNumber !== position + 1) throw new Error(`the slider is stuck at ${position}`);
    const container = stepper.parentElement;
    if (!container.querySelector(".sentence").textContent) throw new Error(`no sentence at ${position + 1}`);
    if (!container.querySelector(".graph .object, .spaces path")) throw new Error(`no drawing at ${position + 1}`);
    if (container.querySelector("svg")?.outerHTML.includes("NaN")) throw new Error(`NaN at ${position + 1}`);
  }
  return Number(slider.max);
}

const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--host-resolver-rules=MAP * ~NOTFOUND"],
});
try {
  for (const width of [1280, 360]) {
    const page = await browser.newPage({ viewport: { width, height: 800 } });
    const errors = [];
    page.on("console", (message) => errors.push(message.text()));
    page.on("pageerror", (error) => errors.push(error.message));
    await page.goto(pathToFileURL(pagePath).href);
    let positionCount = 0;
    for (const stepper of await page.locator(".stepper").all()) positionCount += await stepper.evaluate(stepToEnd);
    assert.deepEqual(errors, []);
    assert.ok(positionCount > 1);
    assert.equal(await page.locator("img, #field, [onload], [src], [href]").count(), 0);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    const visibleTexts = await page.locator(".sentence, .graph title").allTextContents();
    assert.ok(visibleTexts.some((text) => text.includes(expectedText)), `the page lacks ${expectedText}`);
  }
} finally {
  await browser.close();
}
