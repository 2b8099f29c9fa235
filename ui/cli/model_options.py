"""The options that select a model, shared by the agent and every command that starts workers."""

import argparse
import os
import re
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.providers.catalog.selection import ModelChoice
lazy from travis.actors.providers.params import GenerationParams, parse_param
lazy from travis.workers.api import parse_duration

_MODEL_PARAMETER_HELP = {
    "temperature": ("N", "0 to 2"),
    "top_p": ("N", "0 to 1"),
    "max_tokens": ("N", "the maximum output tokens of a reply"),
    "timeout_seconds": ("N", "the read timeout of a provider request"),
    "provider_sort": ("ORDER", "for OpenRouter: price, throughput or latency"),
    "stop": ("A,B", "stop sequences, or a JSON array of them"),
}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--provider", metavar="ID")
    add("--model", metavar="PATTERN", help="provider/id, an id, or part of one; may end in :LEVEL")
    add("--models", metavar="A,B", help="patterns or globs to cycle through")
    add("--base-url", metavar="URL", help="a server such as Ollama or llama.cpp")
    add("--thinking", metavar="LEVEL", help="off, minimal, low, medium, high, xhigh or max")
    add("--dotenv", metavar="FILE", help="default: the nearest .env, in a trusted directory")
    add("--offline", action="store_true", help="send nothing but model requests")
    for name, (metavar, help_text) in _MODEL_PARAMETER_HELP.items():
        add(f"--{name.replace('_', '-')}", metavar=metavar, help=help_text)


def add_max_wait_option(parser: argparse.ArgumentParser) -> None:
    help_text = "wait this long for a rate limit or an outage to end; default 12h"
    parser.add_argument("--max-wait", type=_parse_max_wait, metavar="TIME", help=help_text)


def _parse_max_wait(text: str) -> float:
    if (seconds := parse_duration(text)) is None:
        raise argparse.ArgumentTypeError(f"expected 0 or a time such as 30m or 2h, got {text!r}")
    return seconds


def add_trust_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("-a", "--approve", action="store_const", const=True, help="trust the project for this run")
    add(
        *("-na", "--no-approve"),
        dest="approve",
        action="store_const",
        const=False,
        help="distrust the project for this run",
    )


def parse_model_choice(args: argparse.Namespace) -> ModelChoice:
    if re.match(r"[^/]*//[^/]*@", args.base_url or ""):  # a ModelChoice is stored on disk
        message = "--base-url contains a password. Put the URL in TRAVIS234_WORKER_LLM_BASE_URL."
        raise TravisError(ErrorCode.USAGE, message)
    provided_params = {
        name: text for name in _MODEL_PARAMETER_HELP if (text := getattr(args, name)) is not None
    }
    return ModelChoice(
        args.provider,
        args.model,
        args.base_url,
        args.thinking,
        args.dotenv and str(Path(os.path.expanduser(args.dotenv)).absolute()),
        args.offline,
        GenerationParams(
            **{name: parse_param(name, text) for name, text in provided_params.items()}
        ),
        tuple(filter(None, map(str.strip, (args.models or "").split(",")))),
    )
