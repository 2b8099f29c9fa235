// Vitest loads a reporter as an ES module.
import { createRequire } from "node:module";

export default createRequire(import.meta.url)("./vitest.cjs");
