;; Allocates enough to cause many collections, and then ends in one of several ways.
(module
  (import "wasi_snapshot_preview1" "clock_time_get" (func $clock (param i32 i64 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (type $cell (struct (field (ref null $cell))))
  (global $list (mut (ref null $cell)) (ref.null none))
  ;; Bytes 0 to 8 describe the buffer, which starts at 16.
  (memory 4)
  (data (i32.const 0) "\10\00\00\00\01\00\00\00")

  (func $grow (param $cell_count i32)
    (loop $next
      (global.set $list (struct.new $cell (global.get $list)))
      (br_if $next (local.tee $cell_count (i32.sub (local.get $cell_count) (i32.const 1))))))
  (func $work (export "returns") (global.set $list (ref.null none)) (call $grow (i32.const 30_000)))
  (func $print (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))

  (func (export "traps") (call $work) (unreachable))
  (func (export "exits") (call $work) (call $exit (i32.const 3)))
  (func (export "blocks_on_stdin")
    (call $work)
    (call $print)
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8))))
  (func (export "works_forever") (call $work) (call $print) (loop (call $work) (br 0)))
  (func (export "prints_forever") (call $work) (loop (call $print) (br 0)))

  ;; Reads the clock before, between and after short bursts of allocation, and prints the readings in binary.
  (func (export "samples_clock") (local $length i32)
    (loop $next
      (if (local.get $length) (then (call $grow (i32.const 25))))
      (drop (call $clock (i32.const 1) (i64.const 0) (i32.add (i32.const 16) (local.get $length))))
      (br_if $next (i32.lt_u (local.tee $length (i32.add (local.get $length) (i32.const 8))) (i32.const 160_000))))
    (i32.store (i32.const 4) (local.get $length))
    (call $print)))
