;; B dies just after a marking cycle has begun. A second cycle follows.
(module
  (import "stillpoint" "begin_marking" (func $begin_marking))
  (import "stillpoint" "mark_step" (func $mark_step (result i32)))
  (type $node (struct (field $next (mut (ref null $node)))))
  (global $list (mut (ref null $node)) (ref.null $node))

  (func $finish_marking
    (loop $next (br_if $next (call $mark_step))))

  (func $main (export "_start")
    (global.set $list (struct.new_default $node))
    (struct.set $node $next (global.get $list) (struct.new_default $node))
    (call $begin_marking)
    (struct.set $node $next (global.get $list) (ref.null $node))
    (call $finish_marking)
    (call $begin_marking)
    (call $finish_marking)))
