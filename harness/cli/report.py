"""`harness report`."""

from argparse import ArgumentParser
from pathlib import Path

from harness.cli.options import add_tables, check_target, write_target
from harness.terminal import plain


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="harness report", description="Write tables as one HTML page that works offline.")
    add_tables(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    args = parser.parse_intermixed_args(argv)
    check_target(args.output, (".html", ".htm"))

    from harness.analysis.loading import load
    from harness.analysis.report import render_report

    rows = load(*args.tables, where=args.where, last=args.last, without=("rank_latencies_s", "output_ids"))
    write_target(args.output, render_report(rows).encode())
    print(plain(str(args.output)))
    return 0
