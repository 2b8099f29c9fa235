// Writes events and answers questions about the selection, for every JavaScript runner.
"use strict";
const { appendFileSync } = require("node:fs");
const path = require("node:path");
const config = require("./config.json");

const eventsPath = path.join(config.events, `${process.pid}-${Math.random()}.jsonl`);
const { stringify } = JSON;
// Buffer replaces lone surrogates, which are not valid in a report.
const replaceSurrogates = (_key, value) =>
  typeof value === "string" ? Buffer.from(value).toString() : value;

function writeEvent(runner, type, fields) {
  appendFileSync(eventsPath, `${stringify({ type, runner, ...fields }, replaceSurrogates)}\n`);
}

// `titles` are those of the enclosing suites and the test. They are empty for a load error.
function writeCase(runner, { titles = [], error, ...fields }) {
  const name = titles.join(" > ");
  writeEvent(runner, "case", { name, declaredName: titles.at(-1), ...describeError(error), ...fields });
}

function describeError(error) {
  if (error === undefined || error === null) return {};
  const isAssertion = error.matcherResult || /Assertion/.test(error.name);
  const message = typeof error.message === "string" ? error.message : require("node:util").inspect(error);
  return {
    errorType: isAssertion ? "AssertionError" : String(error.name ?? ""),
    message: `${error.name ? `${error.name}: ` : ""}${message}`.slice(0, 8000),
  };
}

function markDescendantsAsNested() {
  process.env.TRAVIS234_INSIDE_TEST_RUN = String(process.pid);
  process.env.NODE_OPTIONS = (process.env.NODE_OPTIONS ?? "").replace(config.nodeOptions, "");
}

// Only the base name is compared, because a build step may compile src/a.ts to dist/a.js.
const getStem = (file) => path.parse(file).name;
const selectedStems = config.selection && Object.keys(config.selection).map(getStem);
const isFileSelected = (file) => !selectedStems || selectedStems.includes(getStem(file));

// Jest and Vitest report the tests that a name pattern excludes as skipped.
const isNameSelected = (titles) =>
  !config.namePattern || new RegExp(config.namePattern).test(titles.join(" "));

const hasOption = (...names) => process.argv.slice(2).some((arg) => names.includes(arg.split("=")[0]));

// Arguments after "--" are not options, so `args` go before it.
function addArguments(...args) {
  const index = process.argv.indexOf("--");
  process.argv.splice(index < 0 ? process.argv.length : index, 0, ...args);
}

function addSelectionArguments() {
  if (config.selection && !hasOption("--passWithNoTests")) addArguments("--passWithNoTests");
  if (config.namePattern && !hasOption("-t", "--testNamePattern")) {
    addArguments(`--testNamePattern=${config.namePattern}`);
  }
}

module.exports = {
  addArguments,
  addSelectionArguments,
  config,
  hasOption,
  isFileSelected,
  isNameSelected,
  markDescendantsAsNested,
  selectedStems,
  writeCase,
  writeEvent,
};
