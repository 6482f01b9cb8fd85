;; One marking cycle over a small tree, and an object that refers into it but is garbage itself.
(module
  (import "stillpoint" "begin_marking" (func $begin_marking))
  (import "stillpoint" "mark_step" (func $mark_step (result i32)))
  (type $node (struct (field $left (ref null $node)) (field $right (ref null $node))))
  (global $tree (mut (ref null $node)) (ref.null $node))

  (func $main (export "_start") (local $leaf (ref $node))
    (global.set $tree
      (struct.new $node
        (struct.new $node (struct.new_default $node) (local.tee $leaf (struct.new_default $node)))
        (struct.new $node (struct.new_default $node) (ref.null $node))))
    (drop (struct.new $node (local.get $leaf) (ref.null $node)))
    (call $begin_marking)
    (loop $next (br_if $next (call $mark_step)))))
