#!/usr/bin/env bash
# Every GPU test and benchmark. It needs no network, and 80 GB of GPU memory.
#
#     benchmarks/gpu.sh [tests] [llama] [gemma] [untuned] [ladder]     all of them by default
#
# Tables go to $RESULTS (results/gpu), and $PYTHON (.venv's, or else python3) runs everything.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
failed=0

sweep() {
    local table=${RESULTS:-results/gpu}/fused-$1
    shift
    "$python" -m harness -m device=cuda model.weights=random measure.repeats=3 "$@" "output=$table" || failed=1
}

[ $# -gt 0 ] || set -- tests llama gemma untuned ladder
one_sequence=(model=llama-3-8b workload.prompt_tokens=128 workload.new_tokens=256)
for part in "$@"; do
    case $part in
    tests) "$python" -m pytest tests/test_gpu.py tests/backends/fused/test_on_gpu.py || failed=1 ;;
    llama) sweep llama "${one_sequence[@]}" backend=hf-compiled,fused,fused-fp8,fused-int8,fused-int4 profile=true ;;
    gemma) sweep gemma model=gemma-7b workload=batch backend=hf-compiled,fused,fused-fp8,fused-fp8-kv profile=true ;;
    untuned)
        sweep untuned --config-dir benchmarks/presets model=qwen2-7b backend=hf-compiled,fused,fused-int4 \
            workload.batch_size=8 workload.prompt_tokens=2048
        ;;
    ladder) sweep ladder "${one_sequence[@]}" +experiment=ladder ;;
    *)
        echo "unknown part: $part" >&2
        exit 2
        ;;
    esac
done
exit $failed
