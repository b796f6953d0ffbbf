"""`harness compare`."""

import sys
from argparse import ArgumentParser

from harness.cli.options import add_format, add_selection
from harness.errors import BadInput, require_choice

GATES = ("slower", "output", "fidelity")


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="harness compare", description="Say whether one table, or one setting, is faster.")
    parser.add_argument("before", metavar="BEFORE", help="a table")
    parser.add_argument("after", metavar="AFTER", nargs="?", help="a second table, paired with the first by cell")
    parser.add_argument("--baseline", action="append", metavar="KEY=VALUE", help="compare one table's rows with these")
    parser.add_argument("--metric", default="tokens_per_s", help="tokens_per_s (default), latency, ttft or tpot")
    parser.add_argument("--tolerance", type=float, default=0.03, help="the change that counts as same (default: 0.03)")
    parser.add_argument("--fail-on", action="append", metavar=",".join(GATES), help="exit with 1 on such a regression")
    add_selection(parser)
    add_format(parser)
    args = parser.parse_intermixed_args(argv)
    gates = [gate.strip() for listed in args.fail_on or [] for gate in listed.split(",")]
    for gate in gates:
        require_choice("--fail-on", gate, GATES)

    from harness.analysis import formats, verdicts
    from harness.analysis.comparison import build_comparison

    comparison = build_comparison(
        args.before, args.after, args.baseline, args.metric, args.tolerance, args.where, args.last
    )
    if args.format in ("table", "md"):
        formats.print_blocks(verdicts.comparison_blocks(comparison), markdown=args.format == "md")
    else:
        (formats.print_csv if args.format == "csv" else formats.print_json)(comparison.records)
        for listing in verdicts.caveats(comparison):
            for item in listing.items:
                print(formats.one_line(f"{listing.title.lower()}: {item}"), file=sys.stderr)
    if not gates:
        return 0
    tripped, unknown = verdicts.check_gates(comparison, gates)
    if unknown and not tripped:
        raise BadInput("\n".join(["The gate cannot decide.", *formats.at_most(unknown, 10)]))
    for reason in formats.at_most(tripped, 20):
        print(f"gate: {formats.one_line(reason)}", file=sys.stderr)
    return 1 if tripped else 0
