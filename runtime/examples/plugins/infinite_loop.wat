;; Calls `memory.grow` in an infinite loop, which continues after the memory limit is reached.
(module
  (import "env" "memory" (memory 1))
  (type $Bytes (array (mut i8)))
  (func $filter (export "filter") (param (ref $Bytes)) (result (ref $Bytes))
    (loop $grow
      (drop (memory.grow (i32.const 1)))
      (br $grow))
    (unreachable)))
