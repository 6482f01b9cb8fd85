#!/usr/bin/env bash
# Usage: build.sh OUT_DIR [SOURCE_DIR]
#
# Compiles each NAME.kt in SOURCE_DIR to OUT_DIR/NAME.wasm, a Wasm GC module for WASI preview 1,
# and to OUT_DIR/NAME.jar for HotSpot. SOURCE_DIR defaults to this directory.
# If it has a harness.kt, that file is compiled into every program.
# Java and npm must be on the PATH: npm fetches the Kotlin compiler into the user's cache once.
set -euo pipefail

readonly kotlin_version=2.4.20

if (($# < 1 || $# > 2)); then
  echo "usage: $0 OUT_DIR [SOURCE_DIR]" >&2
  exit 2
fi
out_dir=$1
source_dir=${2:-$(dirname "${BASH_SOURCE[0]}")}
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/stillpoint/kotlin-$kotlin_version
compiler=$prefix/node_modules/kotlin-compiler

if [[ ! -f $compiler/bin/kotlinc-wasm ]]; then
  npm install --prefix "$prefix" --ignore-scripts --silent "kotlin-compiler@$kotlin_version"
fi
# The package does not mark its launchers as executable.
chmod +x "$compiler"/bin/*

# Each run of the compiler is short, so the JVM's optimising tier would cost more than it saves.
export JAVA_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx2g"
kotlinc() {
  "$compiler/bin/kotlinc-wasm" \
    -Xwasm-target=wasm-wasi -libraries "$compiler/lib/kotlin-stdlib-wasm-wasi.klib" "$@"
}

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out_dir"

harness=()
if [[ -f $source_dir/harness.kt ]]; then
  harness=("$source_dir/harness.kt")
fi

for source in "$source_dir"/*.kt; do
  name=$(basename "$source" .kt)
  [[ $name != harness ]] || continue
  echo "compiling $name" >&2
  # The compiler works in two steps: source to a library, then library to a linked module.
  kotlinc -ir-output-name "$name" -ir-output-dir "$stage/library" "${harness[@]}" "$source"
  kotlinc -ir-output-name "$name" -ir-output-dir "$stage/linked" \
    -Xinclude="$stage/library/$name.klib" -Xir-produce-js -Xir-dce
  cp "$stage/linked/$name.wasm" "$out_dir/"
  "$compiler/bin/kotlinc-jvm" -include-runtime -d "$out_dir/$name.jar" "${harness[@]}" "$source"
done
