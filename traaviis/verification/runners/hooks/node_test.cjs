// Reports and selects the tests of node:test, in the process that runs one test file.
//
// This listens to the runner's TestsStream. A reporter in NODE_OPTIONS would conflict with a
// --test-reporter option in the project's own command.
"use strict";
const EventEmitter = require("node:events");
const { Readable } = require("node:stream");
const path = require("node:path");
const { fileURLToPath } = require("node:url");
const recorder = require("./node_recorder.cjs");

const toPath = (file) => (file?.startsWith("file:") ? fileURLToPath(file) : file);
let hasFailedTest = false;

function observeStream(stream, entryFile) {
  const titles = [];
  const types = new Map();
  const getKey = (data) => `${data.nesting} ${data.name}`;
  let pendingCount = 0;

  function recordResult(data, outcome) {
    if (data.nesting === 0) pendingCount -= 1;
    const error = data.details?.error;
    const isSuite = data.details?.type === "suite";
    const isIgnored = [data.skip, data.todo].some((flag) => flag !== undefined && flag !== false);
    if (isSuite && !isIgnored && (!error || error.failureType === "subtestsFailed")) return;
    hasFailedTest ||= outcome === "failed" && !isIgnored;
    const testTitles = [...titles.slice(0, data.nesting), data.name];
    recorder.writeCase("node", {
      file: entryFile ?? toPath(data.file),
      titles: testTitles,
      // A subtest runs only if its outermost enclosing test does.
      declaredName: testTitles.find((name, nesting) => types.get(getKey({ nesting, name })) !== "suite"),
      line: data.line,
      outcome: isIgnored ? "skipped" : outcome,
      error: error?.cause ?? error,
    });
  }

  recorder.writeEvent("node", "start");
  recorder.markDescendantsAsNested();
  stream.on("test:enqueue", (data) => {
    types.set(getKey(data), data.type);
    if (data.nesting === 0) pendingCount += 1;
  });
  stream.on("test:start", (data) => (titles[data.nesting] = data.name));
  stream.on("test:pass", (data) => recordResult(data, "passed"));
  stream.on("test:fail", (data) => recordResult(data, "failed"));
  process.on("exit", () => {
    if (pendingCount <= 0) recorder.writeEvent("node", "end");
  });
}

// Node sends the events of the tests that a name pattern excludes to a second stream, which it
// constructs when the first such test starts. That stream can emit before the real one does.
function trackDiscardedStreams() {
  const streams = new WeakSet();
  const { init } = EventEmitter;
  EventEmitter.init = function initAndTrackStream(...args) {
    const isTestsStream = this.constructor?.name === "TestsStream";
    if (isTestsStream && /at new TestsStream .*\n *at \w+\.start /.test(new Error().stack)) streams.add(this);
    return init.apply(this, args);
  };
  return streams;
}

exports.installHooks = function installHooks() {
  const entryFile = process.env.NODE_TEST_CONTEXT && process.argv[1] ? process.argv[1] : undefined;
  if (entryFile) {
    if (!recorder.isFileSelected(entryFile)) process.exit(0);
    recorder.markDescendantsAsNested();
    let uncaughtError;
    process.on("uncaughtExceptionMonitor", (error) => (uncaughtError ??= error));
    process.on("exit", (exitCode) => {
      if (exitCode && !hasFailedTest) {
        const error = uncaughtError ?? new Error(`The process exited with code ${exitCode}.`);
        recorder.writeCase("node", { file: entryFile, error });
      }
    });
  }
  // The stream is not exported, so it is recognized by its first event.
  const discardedStreams = trackDiscardedStreams();
  const inherited = Object.getPrototypeOf(Readable.prototype);
  Object.defineProperty(Readable.prototype, "emit", {
    configurable: true,
    writable: true,
    value: function emit(type, data) {
      if (type === "test:enqueue" && !discardedStreams.has(this)) {
        delete Readable.prototype.emit;
        // A process that only starts the test files reports each of them as a test.
        if (path.resolve(data.name) !== toPath(data.file)) observeStream(this, entryFile);
      }
      return inherited.emit.apply(this, arguments);
    },
  });
};
