#!/usr/bin/env node
// Builds the same command as ui/cli/docker_launcher.py, which documents the flags.
// A test compares the two.
const { spawn } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const { isatty } = require("node:tty");
const { parseEnv } = require("node:util");

const HOME = "/travis-home";
const { env } = process;

function exitWithError(message) {
  console.error(`travis234: ${message}`);
  process.exit(2);
}

function resolveRealPath(pathText) {
  const absolutePath = path.resolve(pathText.replace(/^~(?=\/|$)/, os.homedir));
  if (fs.existsSync(absolutePath)) return fs.realpathSync(absolutePath);
  return path.join(resolveRealPath(path.dirname(absolutePath)), path.basename(absolutePath));
}

function splitArguments(argv) {
  const launcherOptions = { cwd: "." };
  const agentArgs = [];
  while (argv.length && argv[0] !== "--") {
    const arg = argv.shift();
    const [, name, value] = arg.match(/^--(cwd|dotenv)(?:=(.*))?$/s) ?? [];
    if (name) {
      launcherOptions[name] = value ?? argv.shift() ?? exitWithError(`--${name} needs a path.`);
    } else {
      agentArgs.push(arg);
    }
  }
  return [launcherOptions, [...agentArgs, ...argv]];
}

function formatMount(source, target) {
  const quoteField = (field) =>
    /[",\r\n]/.test(field) ? `"${field.replaceAll('"', '""')}"` : field;
  return `--mount=type=bind,${quoteField(`source=${source}`)},${quoteField(`target=${target}`)}`;
}

function buildProtectiveMounts(workspace) {
  const getPath = (name) => path.join(workspace, name);
  const isRealPath = (file) => fs.existsSync(file) && file === resolveRealPath(file);
  const git = getPath(".git");
  const isRepository = isRealPath(git) && fs.statSync(git).isDirectory();
  for (const name of [".travis234", ...(isRepository ? [".git/hooks"] : [])]) {
    try {
      fs.mkdirSync(getPath(name));
    } catch {}
  }
  const names = isRepository ? [".git/config", ".git/hooks"] : [".git"];
  const readOnlyPaths = [...names, ".travis234", ".mcp.json"].map(getPath).filter(isRealPath);
  return [
    ...(isRepository ? [formatMount(git, git)] : []),
    ...readOnlyPaths.map((file) => `${formatMount(file, file)},readonly`),
  ];
}

function openEnvFile(dotenv) {
  const text = new TextDecoder("utf-8", { fatal: true }).decode(fs.readFileSync(dotenv));
  const values = Object.entries(parseEnv(text)).filter(([, value]) => value);
  const multilineEntry = values.find((pair) => pair.join().includes("\n"));
  if (multilineEntry) exitWithError(`${dotenv}: Docker needs ${multilineEntry[0]} on one line.`);
  const tempPath = path.join(os.tmpdir(), `travis234-${crypto.randomUUID()}`);
  const file = fs.openSync(tempPath, "wx+", 0o600);
  fs.unlinkSync(tempPath);
  fs.writeSync(file, values.map((pair) => `${pair.join("=")}\n`).join(""), 0);
  return file;
}

function launchContainer() {
  const [launcherOptions, agentArgs] = splitArguments(process.argv.slice(2));
  const workspace = resolveRealPath(launcherOptions.cwd);
  const stateDirectory = resolveRealPath(env.TRAVIS234_SANDBOX_HOME || "~/.travis234/sandbox-home");
  if (!fs.statSync(workspace, { throwIfNoEntry: false })?.isDirectory()) {
    exitWithError(`The workspace ${workspace} is not a directory.`);
  }
  const agentDirectory = env.TRAVIS234_CODING_AGENT_DIR || "~/.travis234/agent";
  const isInWorkspace = (directory) => path.relative(workspace, directory).split("/")[0] !== "..";
  if (["~", agentDirectory].map(resolveRealPath).some(isInWorkspace)) {
    const hint = "Give --cwd a directory that contains neither your home nor Travis's keys.";
    exitWithError(`The container would see all of ${workspace}. ${hint}`);
  }
  fs.mkdirSync(stateDirectory, { recursive: true, mode: 0o700 });
  const image = env.TRAVIS234_SANDBOX_IMAGE || env.TRAVIS234_IMAGE;
  const { dotenv } = launcherOptions;
  const envDescriptors = dotenv ? [openEnvFile(resolveRealPath(dotenv))] : [];
  const command = [
    ...["run", "--rm", "--init", "--interactive", "--cap-drop=ALL"],
    ...["--security-opt=no-new-privileges", "--pids-limit=4096"],
    "--add-host=host.docker.internal:host-gateway",
    `--user=${process.getuid()}:${process.getgid()}`,
    ...(isatty(0) && isatty(1) ? ["--tty", "--env=TERM", "--env=COLORTERM"] : []),
    ...[formatMount(workspace, workspace), formatMount(stateDirectory, HOME)],
    ...buildProtectiveMounts(workspace),
    `--workdir=${workspace}`,
    ...[`--env=HOME=${HOME}`, `--env=TRAVIS234_CODING_AGENT_DIR=${HOME}/agent`],
    ...["--env=TRAVIS234_SANDBOX=1", `--env=TRAVIS234_WORKSPACE_ROOT=${workspace}`],
    ...envDescriptors.map(() => "--env-file=/dev/fd/3"),
    ...(image ? ["--", image] : ["--pull=never", "--", "travis234:local"]),
    ...agentArgs,
  ];
  const docker = spawn("docker", command, { stdio: [0, 1, 2, ...envDescriptors] });
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) {
    process.on(signal, () => docker.kill(signal));
  }
  docker.on("error", () => exitWithError("This launcher needs docker on PATH."));
  docker.on("exit", (code, signal) => process.exit(code ?? 128 + os.constants.signals[signal]));
}

try {
  launchContainer();
} catch (error) {
  if (!error.code) throw error;
  exitWithError(error.message);
}
