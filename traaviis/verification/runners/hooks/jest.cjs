// Reports and selects the tests of Jest, as its results processor. Reporters stay as configured.
"use strict";
const recorder = require("./node_recorder.cjs");

const OUTCOMES = { passed: "passed", failed: "failed" };

function getError(test) {
  const message = test.failureMessages.join("\n").split(/\n\s+at /)[0];
  const isAssertion = test.failureDetails?.[0]?.matcherResult || /^(Error: )?\S*(assert|expect)/.test(message);
  const [, name, text] = /^(?:(\w*Error): )?(.*)$/s.exec(message);
  return { name: isAssertion ? "AssertionError" : name, message: text };
}

module.exports = function processResults(results) {
  recorder.writeEvent("jest", "start");
  for (const { testFilePath: file, testExecError, testResults } of results.testResults) {
    if (testExecError) recorder.writeCase("jest", { file, error: testExecError });
    for (const test of testResults) {
      const titles = [...test.ancestorTitles, test.title];
      const outcome = OUTCOMES[test.status] ?? "skipped";
      if (outcome === "skipped" && !recorder.isNameSelected(titles)) continue;
      const error = outcome === "failed" ? getError(test) : undefined;
      recorder.writeCase("jest", { file, titles, outcome, error });
    }
  }
  recorder.writeEvent("jest", "end");
  return results;
};

module.exports.installHooks = function installHooks(packageDirectory) {
  const conflictingOptions = ["--testResultsProcessor", "--listTests", "--showConfig", "--clearCache"];
  if (recorder.hasOption(...conflictingOptions, "--version", "-v", "--help", "-h")) return;
  recorder.markDescendantsAsNested();
  recorder.addArguments(`--testResultsProcessor=${__filename}`);
  recorder.addSelectionArguments();
  if (recorder.config.selection && !recorder.hasOption("--filter")) {
    const filter = require("./jest_filter.cjs");
    filter.majorVersion = parseInt(require(`${packageDirectory}/package.json`).version);
    recorder.addArguments(`--filter=${require.resolve("./jest_filter.cjs")}`);
  }
};
