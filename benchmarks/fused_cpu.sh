#!/usr/bin/env bash
# The fused backend beside its peers on a CPU. The peers need llama.cpp (see presets/) and `harness setup ipex`.
#
#     benchmarks/fused_cpu.sh [integers] [floats] [lead] [ladder] [batch] [long] [start]     all of them by default
#
# Tables go to $RESULTS (results/cpu).
set -euo pipefail
cd "$(dirname "$0")/.."

sweep() {
    harness -m --config-dir benchmarks/presets device=cpu "$@" "output=${RESULTS:-results/cpu}/fused-cpu-$part"
}

[ $# -gt 0 ] || set -- integers floats lead ladder batch long start
few=(workload.new_tokens=8 measure.warmup=1 measure.repeats=3 fidelity.enabled=false)
rounds=measure.rounds=3
for part in "$@"; do
    case $part in
    integers)
        sweep backend=bigdl,llama-cpp-q4_0,fused-int4,llama-cpp-q8_0,fused-int8 dtype=bf16 workload.new_tokens=64 "$rounds"
        ;;
    floats) sweep backend=ipex,fused dtype=fp32,bf16 workload.new_tokens=64 "$rounds" ;;
    lead)
        sweep backend=llama-cpp-q4_0,fused-int4,ipex,fused dtype=bf16 workload.new_tokens=64 measure.rounds=12 \
            fidelity.enabled=false
        ;;
    ladder) sweep +experiment=ladder dtype=fp32 measure.repeats=3 "$rounds" ;;
    batch) sweep backend=hf-compiled,fused model=qwen3-0.6b model.weights=random workload.batch_size=8 "${few[@]}" "$rounds" ;;
    long) sweep backend=hf-compiled,fused workload.prompt_tokens=2048 "${few[@]}" "$rounds" ;;
    start)
        cache=$(mktemp -d)
        for label in cold warm; do
            HARNESS_CACHE=$cache sweep backend=fused-int4 dtype=bf16 label=$label "${few[@]}" profile=true
        done
        rm -r "$cache"
        ;;
    *)
        echo "unknown part: $part" >&2
        exit 2
        ;;
    esac
done
