;; A local refers to a list that the program will never read again.
(module
  (import "stillpoint" "collect_young" (func $collect_young))
  (type $node (struct (field $next (mut (ref null $node)))))
  (global $is_verbose (mut i32) (i32.const 0))

  (func $build_list (result (ref $node))
    (struct.new $node (struct.new $node (struct.new_default $node))))

  (func $print (param $list (ref null $node)))

  (func $main (export "_start") (local $list (ref null $node))
    (local.set $list (call $build_list))
    ;; This is the last use of the list, but it does not run. So nothing overwrites the local's word in the frame.
    (if (global.get $is_verbose) (then (call $print (local.get $list))))
    (call $collect_young)))
