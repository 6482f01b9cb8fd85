;; A tree in which two parents share a child, and one object that nothing refers to.
(module
  (import "stillpoint" "collect_young" (func $collect_young))
  (type $node (struct (field $left (ref null $node)) (field $right (ref null $node))))
  (global $tree (mut (ref null $node)) (ref.null $node))

  (func $main (export "_start") (local $shared (ref $node))
    (local.set $shared (struct.new_default $node))
    (drop (struct.new_default $node))
    (global.set $tree
      (struct.new $node
        (struct.new $node (ref.null $node) (local.get $shared))
        (struct.new $node (local.get $shared) (ref.null $node))))
    (call $collect_young)))
