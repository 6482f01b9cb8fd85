#!/usr/bin/env bash
# Usage: build.sh OUT_DIR [SOURCE_DIR]
#
# Compiles each NAME.ml in SOURCE_DIR to OUT_DIR/NAME.wasm, a Wasm GC module for WASI preview 1.
# If SOURCE_DIR has a harness.ml, that file is linked into every program.
# Without SOURCE_DIR, it compiles the programs in this directory and the OCaml compiler, and gives the compiler
# a part of its library to compile in OUT_DIR/stdlib.
# It needs ocamlc, wasm_of_ocaml 6.4 or later, and Binaryen.
set -euo pipefail

if (($# < 1 || $# > 2)); then
  echo "usage: $0 OUT_DIR [SOURCE_DIR]" >&2
  exit 2
fi
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$1"

out=$(realpath "$1")
source_dir=${2:-$(dirname "${BASH_SOURCE[0]}")}

# translate NAME: from the bytecode in the stage.
translate() {
  (cd "$stage" && wasm_of_ocaml --opt 2 --enable wasi "$1.byte" -o "$1.js")
  cp "$stage/$1.assets/code.wasm" "$out/$1.wasm"
}

harness=()
if [[ -f $source_dir/harness.ml ]]; then
  cp "$source_dir/harness.ml" "$stage"
  harness=(harness.ml)
fi

for source in "$source_dir"/*.ml; do
  name=$(basename "$source" .ml)
  [[ $name != harness ]] || continue
  cp "$source" "$stage"
  (cd "$stage" && ocamlc "${harness[@]}" "$name.ml" -o "$name.byte")
  translate "$name"
done
if (($# == 2)); then
  exit 0
fi

cp "$(command -v ocamlc.byte)" "$stage"
translate ocamlc
library=$(ocamlc -where)
mkdir -p "$out/stdlib/copies"
cp "$library"/*.cmi "$out/stdlib"
for name in arg buffer format hashtbl list map scanf set; do
  cp "$library/$name.ml" "$out/stdlib/copies/my_$name.ml"
done
