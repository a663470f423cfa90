"""The `clearhead` command. Its flags and file formats are public; the modules in this package are not."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from clearhead.cli import bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="clearhead", description="Tools for Clearhead's attention kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    bench.add_arguments(commands.add_parser("bench", help=bench.SUMMARY, description=bench.SUMMARY, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    try:
        return bench.run(arguments)
    except (ValueError, OSError) as error:
        parser.exit(2, f"clearhead {arguments.command}: {error}\n")
