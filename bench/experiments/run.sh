#!/usr/bin/env bash
# Usage: run.sh OUT_DIR
#
# Takes every figure of docs/performance.md, in under an hour. It resumes if it is run again.
# First build the programs into target/programs, with bench/kotlin/build.sh and bench/ocaml/build.sh.
set -euo pipefail

if (($# != 1)); then
  echo "usage: $0 OUT_DIR" >&2
  exit 2
fi
mkdir -p "$1"
out=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
cargo build --release
stillpoint=target/release/stillpoint

cargo run --profile profiling -p stillpoint-bench --example large_modules -- \
  $stillpoint "" target/programs >"$out/large_modules.txt"
for experiment in bench/experiments/*.toml; do
  name=$out/$(basename "$experiment" .toml)
  $stillpoint compare --experiment "$experiment" --out "$name" --html "$name.html" >"$name.txt"
done
$stillpoint safepoints --poll page --threads 1 --html "$out/safepoints.html" >"$out/safepoints.txt"
$stillpoint safepoints --poll page --strip-mine 1,100,10000,0 --html "$out/strips.html" \
  --invoke main bench/probes/counted_loop.wat 20 >"$out/strips.txt"
cargo run --release -p stillpoint-bench --example baseline_speed -- target/programs/{ocamlc,compiler}.wasm >"$out/baseline_speed.txt"
cargo run --profile profiling -p stillpoint-bench --example calls >"$out/calls.txt"
cargo run --profile profiling -p stillpoint-bench --example slices >"$out/slices.txt"
cargo run --profile profiling -p stillpoint-bench --example profiling -- \
  target/programs/{bank,compiler,interp,json,raytracer,wordcount,alloc,combinators,pipelines}.wasm >"$out/profiling.txt"
