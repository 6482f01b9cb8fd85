;; Traps at offset 34, and names the source map `app.map`.
(module
  (func $inner unreachable)
  (func $main (export "main") (call $inner))
  (@custom "sourceMappingURL" "\07app.map"))
