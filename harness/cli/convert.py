"""`harness convert`."""

from argparse import ArgumentParser
from pathlib import Path

from harness.checkpoints.drafting import check_target, drafted
from harness.checkpoints.shards import parse_size
from harness.checkpoints.sources import fetch_extras, fetch_weights, locate
from harness.cli.options import share_cores
from harness.config import DTYPE_ALIASES, DTYPE_BYTES
from harness.errors import BadInput, require_choice
from harness.importing import lasting_imports
from harness.terminal import plain


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="harness convert", description="Rewrite a checkpoint as safetensors, and verify it.")
    parser.add_argument("source", metavar="SOURCE", help="a folder or hub id, with .bin or safetensors weights")
    parser.add_argument("target", metavar="TARGET", type=Path, help="a new or empty folder")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--shards", type=int, metavar="N", help="write exactly N files of about equal size")
    layout.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="the largest file (default: 5GB)")
    parser.add_argument("--dtype", help=f"cast floating-point tensors to {', '.join(DTYPE_BYTES)}")
    parser.add_argument("--revision", help="the source's branch, tag or commit on the hub")
    parser.add_argument("--check-load", action="store_true", help="also load the result with transformers")
    parser.add_argument("--trust-remote-code", action="store_true", help="let --check-load run the checkpoint's code")
    args = parser.parse_args(argv)

    if args.shards is not None and args.shards < 1:
        raise BadInput(f"--shards is {args.shards}.\nAsk for 1 or more.")
    max_bytes = parse_size(args.max_shard_size)
    dtype = DTYPE_ALIASES.get(args.dtype, args.dtype)
    if dtype is not None:
        require_choice("--dtype", dtype, DTYPE_BYTES)
    folder, target = locate(args.source, args.revision), args.target.expanduser().resolve()
    try:
        check_target(target, folder)
        if not (folder / "config.json").is_file():
            raise BadInput(f"{args.source} has no config.json.\nName the folder that holds it and the weights.")
        with drafted(target) as draft:
            weights = fetch_weights(args.source, folder)
            fetch_extras(args.source, folder)
            share_cores()
            with lasting_imports():
                from harness.checkpoints.converting import check_load, convert

            done = convert(folder, weights, draft, args.shards, max_bytes, dtype)
            if args.check_load:
                check_load(draft, args.trust_remote_code)
    except OSError as error:
        raise BadInput(f"{target} was not written: {error}.") from None
    files = f"{len(done.file_sizes)} files" if len(done.file_sizes) > 1 else "1 file"
    checks = "verified and loaded" if args.check_load else "verified"
    print(plain(f"{args.target}: {done.tensors} tensors in {files}, {sum(done.file_sizes) / 1e6:,.1f} MB, {checks}"))
    return 0
