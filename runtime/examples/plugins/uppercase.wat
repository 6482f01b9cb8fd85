;; Converts lowercase ASCII letters to uppercase.
(module
  (type $Bytes (array (mut i8)))
  (func $filter (export "filter") (param $text (ref $Bytes)) (result (ref $Bytes))
    (local $index i32) (local $byte i32)
    (loop $next_byte
      (if (i32.lt_u (local.get $index) (array.len (local.get $text)))
        (then
          (local.set $byte (array.get_u $Bytes (local.get $text) (local.get $index)))
          (if (i32.lt_u (i32.sub (local.get $byte) (i32.const 97)) (i32.const 26))
            (then (array.set $Bytes (local.get $text) (local.get $index) (i32.sub (local.get $byte) (i32.const 32)))))
          (local.set $index (i32.add (local.get $index) (i32.const 1)))
          (br $next_byte))))
    (local.get $text)))
