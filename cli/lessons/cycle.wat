;; A chain and a ring of two objects each become garbage at the same time.
(module
  (import "stillpoint" "collect_young" (func $collect_young))
  (import "stillpoint" "begin_marking" (func $begin_marking))
  (import "stillpoint" "mark_step" (func $mark_step (result i32)))
  (type $node (struct (field $next (mut (ref null $node)))))
  (global $chain (mut (ref null $node)) (ref.null $node))
  (global $ring (mut (ref null $node)) (ref.null $node))

  (func $finish_counting
    (loop $next (br_if $next (call $mark_step))))

  (func $main (export "_start")
    (global.set $chain (struct.new $node (struct.new_default $node)))
    (global.set $ring (struct.new_default $node))
    (struct.set $node $next (global.get $ring) (struct.new $node (global.get $ring)))
    ;; Each pause ends an epoch, after which the counts are brought up to date.
    (call $collect_young)
    (call $finish_counting)
    (global.set $chain (ref.null $node))
    (global.set $ring (ref.null $node))
    (call $collect_young)
    (call $finish_counting)
    ;; This requests a cycle collection.
    (call $begin_marking)
    (call $finish_counting)))
