;; While the marker runs, the only reference to C moves from the gray B to the black A.
(module
  (import "stillpoint" "begin_marking" (func $begin_marking))
  (import "stillpoint" "mark_step" (func $mark_step (result i32)))
  (type $node (struct (field $next (mut (ref null $node))) (field $other (mut (ref null $node)))))
  (global $list (mut (ref null $node)) (ref.null $node))

  (func $get_next (param $node (ref null $node)) (result (ref null $node))
    (struct.get $node $next (local.get $node)))

  (func $build
    (global.set $list (struct.new_default $node))
    (struct.set $node $next (global.get $list) (struct.new_default $node))
    (struct.set $node $next (call $get_next (global.get $list)) (struct.new_default $node)))

  (func $move_reference (local $b (ref null $node))
    (local.set $b (call $get_next (global.get $list)))
    (struct.set $node $other (global.get $list) (call $get_next (local.get $b)))
    (struct.set $node $next (local.get $b) (ref.null $node)))

  (func $main (export "_start")
    (call $build)
    (call $begin_marking)
    ;; This step makes A black and B gray.
    (drop (call $mark_step))
    (call $move_reference)
    (loop $next (br_if $next (call $mark_step)))))
