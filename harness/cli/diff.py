"""`harness diff`."""

from argparse import ArgumentParser
from pathlib import Path

from harness.cli.options import add_format, check_target, share_cores, write_target
from harness.importing import lasting_imports


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="harness diff", description="Find the first module at which two captures diverge.")
    parser.add_argument("captures", nargs=2, type=Path, metavar="CAPTURE", help="a folder that a run printed")
    add_format(parser)
    parser.add_argument("--all", action="store_true", help="list every module, not only those that add most error")
    parser.add_argument(
        "--plot", nargs="?", type=Path, const=Path("diff.png"), metavar="FILE", help="draw error against depth"
    )
    args = parser.parse_args(argv)
    if args.plot:
        check_target(args.plot, (".png", ".svg", ".pdf"))

    share_cores()
    with lasting_imports():
        from harness.analysis import formats
        from harness.capture.presenting import diff_blocks, plot
        from harness.capture.verdict import diff

    result = diff(*args.captures)
    if args.format == "json":
        formats.print_json(result)
    elif args.format == "csv":
        formats.print_csv(result["modules"])
    else:
        formats.print_blocks(diff_blocks(result, args.all), markdown=args.format == "md")
    if args.plot:
        write_target(args.plot, plot(result, args.plot.suffix))
    return 1 if result["first_divergence"] else 0
