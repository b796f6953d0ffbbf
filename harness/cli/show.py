"""`harness show`."""

from argparse import ArgumentParser

from harness.cli.options import add_format, add_tables
from harness.errors import BadInput

_BULKY = ("token_gaps_ms", "rank_latencies_s", "output_ids")


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="harness show", description="Print tables: a line for each cell, over its rounds.")
    add_tables(parser)
    add_format(parser)
    parser.add_argument("--sort", metavar="COLUMN", help="a column or config key, smallest first")
    parser.add_argument("--descending", action="store_true", help="sort the largest first")
    parser.add_argument("--columns", default="", metavar="A,B", help="more columns or config keys to print")
    parser.add_argument("--each-round", action="store_true", help="a line for each row, with nothing pooled")
    args = parser.parse_intermixed_args(argv)

    from harness.analysis import formats, summary
    from harness.analysis.filtering import column_or_setting
    from harness.analysis.loading import load
    from harness.analysis.naming import Names
    from harness.analysis.pooling import pool_rows

    columns = [name.strip() for name in [*args.columns.split(","), args.sort or ""] if name.strip()]
    skipped = [name for name in _BULKY if name not in columns]
    rows = load(*args.tables, where=args.where, last=args.last, without=skipped)
    for name in set(columns) - {"rounds"}:
        column_or_setting(rows, name)
    apart_by = ["run_id", "round"] if args.each_round else []
    pools = pool_rows(rows, apart_by)
    names = Names(pools, apart_by)
    pools.sort(key=names.order)
    if args.sort:
        known = [pool for pool in pools if pool.value(args.sort) is not None]
        try:
            known.sort(key=lambda pool: pool.value(args.sort), reverse=args.descending)
        except (TypeError, ValueError):
            raise BadInput(f"The values of {args.sort} have no order.\nSort by a number or a text.") from None
        pools = known + [pool for pool in pools if pool.value(args.sort) is None]

    if args.format in ("table", "md"):
        added = [name for name in columns if name not in (*summary.HEADLINE_COLUMNS, *names.varying)]
        formats.print_blocks(summary.summary_blocks(pools, names, [*added, "cell_id"]), markdown=args.format == "md")
    else:
        records = [summary.summary_record(pool, names, [*apart_by, *columns]) for pool in pools]
        (formats.print_csv if args.format == "csv" else formats.print_json)(records)
    return 0
