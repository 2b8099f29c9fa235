"""Run one agent on every task of a split, and score it.

    trvs eval my-package --model anthropic/claude-sonnet-4-5 --output results
    trvs eval packages/* --repeat 5 --budget 20 --output results -- some-agent {prompt}

Running the same command again resumes it. The mean divides by all episodes, errors included.
Exits 0 if every episode was scored, whatever its reward; 1 if not;
2 on invalid input or a failed save.
"""

import argparse

from travis.traaviis.batches.spec import AgentSpec, Candidate
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.ui.trvs.shared.batch_options import (
    add_batch_options,
    build_batch_spec,
    run_batch_detached,
    run_batch_in_foreground,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("packages", nargs="+", metavar="PACKAGE", help="a directory, or an archive")
    add("--split", default="all", metavar="NAME", help="default: all")
    add("--agent", nargs="+", default=[], metavar="ARG", help="its command; or pass it after --")
    add("--model", metavar="PATTERN", help="run the built-in agent; A,B races two models")
    add("--base-url", metavar="URL", help="the model's server, such as Ollama or llama.cpp")
    add_batch_options(parser)


def run_command(args: argparse.Namespace) -> int:
    batch_spec = build_batch_spec(args, [_build_candidate(args)], kind="eval", split=args.split)
    if args.detach:
        return run_batch_detached(batch_spec, args)
    totals = run_batch_in_foreground(batch_spec, args).report["totals"]
    return 2 if totals["persistence_error"] else int(totals["ok"] < totals["tasks"])


def _build_candidate(args: argparse.Namespace) -> Candidate:
    if bool(args.agent) == bool(args.model or args.base_url):
        raise Refusal(
            RefusalCode.AGENT_MISSING, "Pass either the agent's command after --, or --model."
        )
    models = args.model.split(",") if args.model else [None]
    if len(models) > 1:
        agent_specs = tuple(AgentSpec(model=model, base_url=args.base_url) for model in models)
        return Candidate(candidate_key="race", race=agent_specs)
    argv = tuple(args.agent)
    return Candidate(candidate_key="agent", argv=argv, model=models[0], base_url=args.base_url)
