;; `spectest.print_char` over WASI: takes code points or UTF-16 units, and writes UTF-8.
(module
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  ;; Bytes 0 to 7 describe the buffer, 8 to 11 take the count, and the character ends at byte 16.
  (memory (export "memory") 1)
  (global $high_surrogate (mut i32) (i32.const 0))

  (func (export "print_char") (param $code i32)
    (local $at i32) (local $room i32)
    (if (i32.eq (i32.shr_u (local.get $code) (i32.const 10)) (i32.const 0x36))
      (then (global.set $high_surrogate (local.get $code)) (return)))
    (if (i32.eq (i32.shr_u (local.get $code) (i32.const 10)) (i32.const 0x37))
      (then
        (local.set $code
          (i32.sub (i32.add (i32.shl (global.get $high_surrogate) (i32.const 10)) (local.get $code))
            (i32.const 0x35fdc00)))))
    (local.set $at (i32.const 15))
    (if (i32.ge_u (local.get $code) (i32.const 0x80))
      (then
        ;; Each continuation byte takes six bits, and leaves the first byte room for one bit less.
        (local.set $room (i32.const 0x40))
        (loop $continue
          (i32.store8 (local.get $at) (i32.or (i32.const 0x80) (i32.and (local.get $code) (i32.const 0x3f))))
          (local.set $at (i32.sub (local.get $at) (i32.const 1)))
          (local.set $code (i32.shr_u (local.get $code) (i32.const 6)))
          (local.set $room (i32.shr_u (local.get $room) (i32.const 1)))
          (br_if $continue (i32.ge_u (local.get $code) (local.get $room))))
        (local.set $code (i32.or (local.get $code) (i32.mul (local.get $room) (i32.const -2))))))
    (i32.store8 (local.get $at) (local.get $code))
    (i32.store (i32.const 0) (local.get $at))
    (i32.store (i32.const 4) (i32.sub (i32.const 16) (local.get $at)))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))
