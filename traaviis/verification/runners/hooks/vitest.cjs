// Reports and selects the tests of Vitest, as an additional reporter.
"use strict";
const recorder = require("./node_recorder.cjs");

function recordTask(task, file, titles, suiteError) {
  const error = task.result?.errors?.[0] ?? suiteError;
  if (task.tasks) {
    if (task.result?.errors?.length) recorder.writeCase("vitest", { file, error });
    for (const child of task.tasks) recordTask(child, file, [...titles, child.name], error);
    return;
  }
  const state = task.result?.state;
  // After an error in a `beforeAll` hook, Vitest marks the suite's tests as skipped.
  const isFailed = state === "fail" || (state !== "pass" && suiteError);
  const outcome = state === "pass" ? "passed" : isFailed ? "failed" : "skipped";
  if (state === "pass" || state === "fail" || recorder.isNameSelected(titles)) {
    recorder.writeCase("vitest", { file, titles, outcome, error });
  }
}

module.exports = class Reporter {
  #isRecorded = false;

  onTestRunEnd(testModules) {
    this.onFinished(testModules.map((testModule) => testModule.task));
  }

  // Vitest 2 calls only this method, and Vitest 3 calls both.
  onFinished(files = []) {
    if (this.#isRecorded) return;
    this.#isRecorded = true;
    recorder.writeEvent("vitest", "start");
    for (const file of files) recordTask(file, file.filepath, []);
    recorder.writeEvent("vitest", "end");
  }
};

module.exports.installHooks = function installHooks() {
  const isOtherCommand = ["bench", "init", "list"].includes(process.argv[2]);
  if (isOtherCommand || recorder.hasOption("--version", "-v", "--help", "-h")) return;
  recorder.markDescendantsAsNested();
  if (!recorder.hasOption("--reporter")) recorder.addArguments("--reporter=default");
  recorder.addArguments(`--reporter=${require.resolve("./vitest_reporter.mjs")}`);
  if (recorder.selectedStems) {
    // A file runs if its path contains one of these. The last keeps an empty selection empty.
    recorder.addArguments(...recorder.selectedStems.map((stem) => `${stem}.`), "no-other-file");
  }
  recorder.addSelectionArguments();
};
