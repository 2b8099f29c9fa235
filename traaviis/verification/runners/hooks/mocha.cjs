// Reports and selects the tests of Mocha, by listening to its runner. Reporters stay as configured.
"use strict";
const path = require("node:path");
const recorder = require("./node_recorder.cjs");

// Mocha has `titlePath` only since version 4.
const getTitles = (node) => (node.root || !node.parent ? [] : [...getTitles(node.parent), node.title]);

function recordResult(test, outcome, error) {
  const file = test.file ?? test.parent?.file;
  // A failed hook prevents the tests of its suite from running, as a load error does.
  const titles = test.type === "hook" ? [] : getTitles(test);
  recorder.writeCase("mocha", { file: file ? path.resolve(file) : process.cwd(), titles, outcome, error });
}

exports.installHooks = function installHooks(packageDirectory) {
  // Mocha 12 is an ES module. Earlier versions export the class itself.
  const exported = require(packageDirectory);
  const { prototype } = exported.default ?? exported;
  const { loadFilesAsync, run } = prototype;
  let isRunning = false;

  prototype.loadFilesAsync = async function (...args) {
    if (isRunning) return loadFilesAsync.apply(this, args);
    recorder.markDescendantsAsNested();
    try {
      return await loadFilesAsync.apply(this, args);
    } catch (error) {
      // One file that cannot be loaded prevents every test from running.
      recorder.writeCase("mocha", { file: process.cwd(), error });
      throw error;
    }
  };

  prototype.run = function (...args) {
    if (isRunning) return run.apply(this, args);
    isRunning = true;
    recorder.markDescendantsAsNested();
    if (recorder.config.selection) {
      // Every file is loaded, because any of them may define hooks for the others.
      const isSelected = (test) => !test.file || recorder.isFileSelected(test.file);
      (function filterSuite(suite) {
        suite.tests = suite.tests.filter((test) => isSelected(test) && recorder.isNameSelected(getTitles(test)));
        suite.bail(false); // each selected test needs a result
        suite.suites.forEach(filterSuite);
      })(this.suite);
    }
    recorder.writeEvent("mocha", "start");
    return run
      .apply(this, args)
      .on("pass", (test) => recordResult(test, "passed"))
      .on("pending", (test) => recordResult(test, "skipped"))
      .on("fail", (test, error) => recordResult(test, "failed", error))
      .prependOnceListener("end", () => recorder.writeEvent("mocha", "end"));
  };
};
