"""Options that several commands share."""

from argparse import ArgumentParser


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=("table", "md", "csv", "json"), default="table", help="default: table")


def add_tables(parser: ArgumentParser) -> None:
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="a folder of rows (default: results/runs)")
    add_selection(parser)


def add_selection(parser: ArgumentParser) -> None:
    parser.add_argument("--where", metavar="CONDITION", help="keep rows such as \"tpot_ms < 50 and backend == 'hf'\"")
    parser.add_argument("--last", action="store_true", help="keep only the latest run of each table")
