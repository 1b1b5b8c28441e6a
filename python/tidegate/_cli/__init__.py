"""The `tidegate` command, which looks into and steers a running system's store."""

from __future__ import annotations

import logging
import os
import sys

from tidegate._cli import arguments, output


def main(argv: list[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    # A store's warnings are for the apps that use it. Here they would repeat the error.
    logging.getLogger("tidegate").addHandler(logging.NullHandler())
    try:
        options = arguments.parser().parse_args(argv)
        for rows in options.run(options):
            output.show(rows, as_json=options.json, redraw=options.watch is not None)
    except arguments.UsageError as error:
        output.complain(error)
        return 2
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        output.complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
