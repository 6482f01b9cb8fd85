;; A long counted loop, which calls nothing and allocates nothing. Only a poll in the loop can stop it midway.
(module
  (type $numbers (array (mut i32)))

  (func $compute_checksum (param $data (ref $numbers)) (result i32) (local $index i32) (local $sum i32)
    (loop $next
      (local.set $sum
        (i32.add (i32.mul (local.get $sum) (i32.const 31)) (array.get $numbers (local.get $data) (local.get $index))))
      (local.set $index (i32.add (local.get $index) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $index) (array.len (local.get $data)))))
    (local.get $sum))

  (func $main (export "_start") (local $data (ref $numbers))
    (local.set $data (array.new_default $numbers (i32.const 1_000_000)))
    ;; `safepoints` interrupts this loop when it has enough samples.
    (loop $forever
      (array.set $numbers (local.get $data) (i32.const 0) (call $compute_checksum (local.get $data)))
      (br $forever))))
