// The module for Jest's --filter option. `jest.cjs` sets its `majorVersion`.
"use strict";
const { isFileSelected } = require("./node_recorder.cjs");

module.exports = function filterFiles(files) {
  const selectedFiles = files.filter(isFileSelected);
  const expectsObjects = filterFiles.majorVersion < 30;
  return { filtered: expectsObjects ? selectedFiles.map((test) => ({ test })) : selectedFiles };
};
