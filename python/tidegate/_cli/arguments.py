"""The command's grammar."""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from tidegate import __version__
from tidegate._cli import commands

if TYPE_CHECKING:
    from tidegate._cli.output import Rows
    from tidegate._types import Key

_STORE = (
    "a shm:// or Redis URI, env:VARIABLE for one in the environment, or a name, app or process id "
    "from `tidegate list`"
)
_LIMIT = "a name or id from `tidegate list STORE`"
_SECONDS_IN = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(
    r"\s*(\d*\.?\d+)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|)\s*"
)


class UsageError(Exception):
    """The command line is not one that the grammar allows."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _duration(text: str) -> float:
    if match := _DURATION.fullmatch(text.lower()):
        number, unit = match.groups()
        seconds = float(number) * _SECONDS_IN.get(unit, _SECONDS_IN[unit[:1]])
        if 0 < seconds < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a time above zero such as 30s, 5m or 2h")


def _interval(text: str) -> float:
    if not 0.05 <= (seconds := _duration(text)) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 50ms to a day")
    return seconds


def _json_key(text: str) -> Key:
    def key(value: object) -> Key:
        if isinstance(value, list):
            return tuple(map(key, value))
        if isinstance(value, str | int) and not isinstance(value, bool):
            return value
        raise ValueError

    try:
        return key(json.loads(text))
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(
            """expected JSON of strings, integers and arrays, such as '["acme", 42]'"""
        ) from None


def _add_key(command: argparse.ArgumentParser, *, or_all: str | None) -> None:
    group = command.add_mutually_exclusive_group(required=or_all is not None)
    group.add_argument("--key", help="a key, as text")
    group.add_argument(
        "--key-json",
        dest="key",
        type=_json_key,
        metavar="JSON",
        help="""a tuple key, as in '["acme", 42]'""",
    )
    if or_all:
        group.add_argument("--all", action="store_true", help=or_all)


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="tidegate",
        description="Look into and steer the rate limits of a running system.",
        epilog="Start with `tidegate list`, as the user that the system runs as.",
    )
    top.add_argument("--version", action="version", version=f"tidegate {__version__}")
    top.add_argument("--json", action="store_true", help="print JSON")
    top.set_defaults(watch=None)
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)

    def add(
        name: str, run: Callable[[argparse.Namespace], Iterator[Rows]], summary: str
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        command.set_defaults(run=run)
        return command

    command = add("list", commands.list_, "show this host's stores, or the limits in one store")
    command.add_argument("store", metavar="STORE", nargs="?", help=_STORE)

    command = add("stats", commands.stats, "show what each limit has admitted and refused")
    command.add_argument("store", metavar="STORE", help=_STORE)
    command.add_argument("limit", metavar="LIMIT", nargs="?", help=_LIMIT)
    command.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=_interval,
        metavar="INTERVAL",
        help="show live rates, every second or INTERVAL, until Ctrl-C",
    )

    command = add("peek", commands.peek, "show where a key stands, and spend nothing")
    command.add_argument("store", metavar="STORE", help=_STORE)
    command.add_argument("limit", metavar="LIMIT", nargs="?", help=_LIMIT)
    _add_key(command, or_all=None)

    command = add("reset", commands.reset, "forget what a key has spent, and end its pause")
    command.add_argument("store", metavar="STORE", help=_STORE)
    command.add_argument("limit", metavar="LIMIT", help=_LIMIT)
    _add_key(command, or_all="every key, and the pause of the whole limit")

    command = add("pause", commands.pause, "admit nothing for a time")
    command.add_argument("store", metavar="STORE", help=_STORE)
    command.add_argument("limit", metavar="LIMIT", help=_LIMIT)
    command.add_argument("seconds", metavar="TIME", type=_duration, help="such as 30s, 5m or 2h")
    _add_key(command, or_all="the whole limit")

    command = add("set-rate", commands.set_rate, "change a limit's rate, and keep what is spent")
    command.add_argument("store", metavar="STORE", help=_STORE)
    command.add_argument("limit", metavar="LIMIT", help=_LIMIT)
    command.add_argument(
        "rate", metavar="RATE", nargs="+", help="such as 50/minute; one for each stacked limit"
    )

    command = add("remove", commands.remove, "delete a store, with all its limits")
    command.add_argument("store", metavar="STORE_URI", help="a URI, or env:VARIABLE")
    return top
