"""`mxrec profile`: its flags, and the way from files to reports."""

import argparse
import sys
from pathlib import Path
from typing import Any

from mxrec._cli.errors import InputError
from mxrec.profiler import _analysis, _ascend, _inputs, _json, _page, _terminal, _trace
from mxrec.profiler._text import printable

SUMMARY = "Say which link or rank slows a job, and what to do about it."


class _Bandwidths(argparse.Action):
    """Takes one or more NAME=GB/s. What follows them is paths, which argparse cannot tell."""

    def __call__(self, parser: Any, flags: Any, values: Any, option_string: Any = None) -> None:
        for index, text in enumerate(values):
            if index and "=" not in text:
                flags.paths = [*flags.paths, *map(Path, values[index:])]
                return
            name, _, number = text.partition("=")
            try:
                if not name.strip() or not 1e-9 <= float(number) <= 1e9:
                    raise ValueError
            except ValueError:
                message = f"{text!r} is not a transport and its GB/s, such as HCCS=28"
                raise argparse.ArgumentError(self, message) from None
            flags.bandwidths = {**flags.bandwidths, name.strip().upper(): float(number)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        action="extend",
        type=Path,
        default=[],
        metavar="PATH",
        help=f"directories of one recording (up to {_trace.MAX_BYTES >> 20:,} MiB in all), or "
        f"Ascend communication_matrix.json files (up to {_ascend.MAX_BYTES >> 20:,} MiB in all)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print everything as JSON, instead of the summary"
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page with bandwidth heat maps"
    )
    standards = ", ".join(f"{name}={gb_s:g}" for name, (gb_s, _) in _ascend.STANDARDS.items())
    parser.add_argument(
        "--bandwidth",
        dest="bandwidths",
        nargs="+",
        action=_Bandwidths,
        default={},
        metavar="NAME=GB/s",
        help=f"a transport's standard bandwidth (default: {standards}; SHM and TCP as probed)",
    )


def run(paths: list[Path], json: bool, html: Path | None, bandwidths: dict[str, float]) -> None:
    if not paths:
        raise InputError("give a PATH: a recorded directory or a communication_matrix.json")
    try:
        matrix = _inputs.read(paths)
    except OSError as error:
        raise InputError(printable(f"{error.filename or paths[0]}: {error.strerror}")) from error
    except ValueError as error:
        raise InputError(printable(str(error))) from error
    analysis = _analysis.analyse(matrix, bandwidths)

    if html is not None:
        try:
            # Also one that is not among the paths, as in `--html trace/*.jsonl`.
            is_data = html.suffix.lower() in (".json", ".jsonl")
            if html.exists() and (is_data or any(map(html.samefile, paths))):
                raise InputError(printable(f"{html}: the page would overwrite a profile"))
            html.write_text(_page.render(analysis), encoding="utf-8")
        except OSError as error:
            raise InputError(printable(f"{html}: {error.strerror}")) from error
    print(_json.render(analysis) if json else _terminal.render(analysis), flush=True)
    for line in _terminal.warning_lines(analysis):
        print(line, file=sys.stderr)
