// Node loads this file into every process of a check. It installs the hooks for the process's runner.
"use strict";
const { existsSync, realpathSync } = require("node:fs");

if (!process.env.TRAVIS234_INSIDE_TEST_RUN && require("node:worker_threads").isMainThread) {
  const script = process.argv[1] && existsSync(process.argv[1]) ? realpathSync(process.argv[1]) : "";
  const match = /^.*\/node_modules\/(jest|mocha|vitest)(?:-cli)?(?=\/)/.exec(script);
  if (match) require(`./${match[1]}.cjs`).installHooks(match[0]);
  else require("./node_test.cjs").installHooks();
}
