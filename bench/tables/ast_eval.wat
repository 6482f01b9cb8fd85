;; A tree-walking interpreter with a virtual eval on thirteen node classes, running Fibonacci,
;; Collatz and trial division. The class id is immutable; calls use class id + method offset.
(module
  (rec
    (type $Node (sub (struct (field $class i32))))
    (type $Nodes (array (mut (ref null $Node))))
    (type $Frame (array (mut i32)))
    (type $Num (sub final $Node (struct (field $class i32) (field $value i32))))
    (type $Var (sub final $Node (struct (field $class i32) (field $slot i32))))
    (type $Assign
      (sub final $Node
        (struct (field $class i32) (field $slot i32) (field $value (ref null $Node)))))
    (type $Binary
      (sub final $Node
        (struct (field $class i32) (field $left (ref null $Node)) (field $right (ref null $Node)))))
    (type $If (sub final $Node (struct (field $class i32)
      (field $test (ref null $Node)) (field $yes (ref null $Node)) (field $no (ref null $Node)))))
    (type $Block (sub final $Node (struct (field $class i32) (field $items (ref null $Nodes)))))
    (type $Invoke (sub final $Node (struct (field $class i32)
      (field $callee i32) (field $argument (ref null $Node)))))
    (type $Eval (func (param (ref null $Node) (ref null $Frame)) (result i32)))
    (type $Size (func (param (ref null $Node)) (result i32))))

  ;; One row for each class, with ids 1, 3, 5 and so on. Offsets: eval 0, size 1.
  (table $methods 27 27 funcref)
  (elem (table $methods) (i32.const 1) func
    $Num.eval $Leaf.size
    $Var.eval $Leaf.size
    $Assign.eval $Assign.size
    $Add.eval $Binary.size
    $Sub.eval $Binary.size
    $Mul.eval $Binary.size
    $Div.eval $Binary.size
    $Rem.eval $Binary.size
    $Less.eval $Binary.size
    $While.eval $Binary.size
    $If.eval $If.size
    $Block.eval $Block.size
    $Invoke.eval $Invoke.size)

  (global $functions (ref $Nodes) (array.new_default $Nodes (i32.const 4)))

  (func $Num.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (struct.get $Num $value (ref.cast (ref $Num) (local.get $self))))

  (func $Var.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (array.get $Frame
      (local.get $frame)
      (struct.get $Var $slot (ref.cast (ref $Var) (local.get $self)))))

  (func $Assign.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Assign)) (local $node (ref null $Node)) (local $value i32)
    (local.set $this (ref.cast (ref $Assign) (local.get $self)))
    (local.set $node (struct.get $Assign $value (local.get $this)))
    (local.set $value
      (call_indirect $methods (type $Eval)
        (local.get $node)
        (local.get $frame)
        (struct.get $Node $class (local.get $node))))
    (array.set $Frame
      (local.get $frame)
      (struct.get $Assign $slot (local.get $this))
      (local.get $value))
    (local.get $value))

  (func $Add.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.add
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $Sub.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.sub
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $Mul.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.mul
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $Div.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.div_s
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $Rem.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.rem_s
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $Less.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $left (ref null $Node)) (local $right (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (local.set $left (struct.get $Binary $left (local.get $this)))
    (local.set $right (struct.get $Binary $right (local.get $this)))
    (i32.lt_s
      (call_indirect $methods (type $Eval)
        (local.get $left)
        (local.get $frame)
        (struct.get $Node $class (local.get $left)))
      (call_indirect $methods (type $Eval)
        (local.get $right)
        (local.get $frame)
        (struct.get $Node $class (local.get $right)))))

  (func $While.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Binary)) (local $node (ref null $Node))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (loop $again
      (local.set $node (struct.get $Binary $left (local.get $this)))
      (if
        (call_indirect $methods (type $Eval)
          (local.get $node)
          (local.get $frame)
          (struct.get $Node $class (local.get $node)))
        (then
          (local.set $node (struct.get $Binary $right (local.get $this)))
          (drop
            (call_indirect $methods (type $Eval)
              (local.get $node)
              (local.get $frame)
              (struct.get $Node $class (local.get $node))))
          (br $again))))
    (i32.const 0))

  (func $If.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $If)) (local $node (ref null $Node))
    (local.set $this (ref.cast (ref $If) (local.get $self)))
    (local.set $node (struct.get $If $test (local.get $this)))
    (if
      (call_indirect $methods (type $Eval)
        (local.get $node)
        (local.get $frame)
        (struct.get $Node $class (local.get $node)))
      (then (local.set $node (struct.get $If $yes (local.get $this))))
      (else (local.set $node (struct.get $If $no (local.get $this)))))
    (call_indirect $methods (type $Eval)
      (local.get $node)
      (local.get $frame)
      (struct.get $Node $class (local.get $node))))

  (func $Block.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $items (ref null $Nodes)) (local $node (ref null $Node)) (local $i i32) (local $value i32)
    (local.set $items (struct.get $Block $items (ref.cast (ref $Block) (local.get $self))))
    (loop $next
      (local.set $node (array.get $Nodes (local.get $items) (local.get $i)))
      (local.set $value
        (call_indirect $methods (type $Eval)
          (local.get $node)
          (local.get $frame)
          (struct.get $Node $class (local.get $node))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $items)))))
    (local.get $value))

  (func $Invoke.eval (type $Eval) (param $self (ref null $Node)) (param $frame (ref null $Frame))
    (result i32)
    (local $this (ref $Invoke)) (local $node (ref null $Node)) (local $inner (ref $Frame))
    (local.set $this (ref.cast (ref $Invoke) (local.get $self)))
    (local.set $inner (array.new_default $Frame (i32.const 3)))
    (local.set $node (struct.get $Invoke $argument (local.get $this)))
    (array.set $Frame
      (local.get $inner)
      (i32.const 0)
      (call_indirect $methods (type $Eval)
        (local.get $node)
        (local.get $frame)
        (struct.get $Node $class (local.get $node))))
    (local.set $node
      (array.get $Nodes (global.get $functions) (struct.get $Invoke $callee (local.get $this))))
    (call_indirect $methods (type $Eval)
      (local.get $node)
      (local.get $inner)
      (struct.get $Node $class (local.get $node))))

  (func $size (param $node (ref null $Node)) (result i32)
    (call_indirect $methods (type $Size)
      (local.get $node)
      (i32.add (struct.get $Node $class (local.get $node)) (i32.const 1))))
  (func $Leaf.size (type $Size) (param $self (ref null $Node)) (result i32) (i32.const 1))
  (func $Assign.size (type $Size) (param $self (ref null $Node)) (result i32)
    (local $this (ref $Assign))
    (local.set $this (ref.cast (ref $Assign) (local.get $self)))
    (i32.add (i32.const 1) (call $size (struct.get $Assign $value (local.get $this)))))
  (func $Binary.size (type $Size) (param $self (ref null $Node)) (result i32)
    (local $this (ref $Binary))
    (local.set $this (ref.cast (ref $Binary) (local.get $self)))
    (i32.add
      (i32.const 1)
      (i32.add
        (call $size (struct.get $Binary $left (local.get $this)))
        (call $size (struct.get $Binary $right (local.get $this))))))
  (func $If.size (type $Size) (param $self (ref null $Node)) (result i32)
    (local $this (ref $If))
    (local.set $this (ref.cast (ref $If) (local.get $self)))
    (i32.add
      (i32.const 1)
      (i32.add
        (i32.add
          (call $size (struct.get $If $test (local.get $this)))
          (call $size (struct.get $If $yes (local.get $this))))
        (call $size (struct.get $If $no (local.get $this))))))
  (func $Invoke.size (type $Size) (param $self (ref null $Node)) (result i32)
    (local $this (ref $Invoke))
    (local.set $this (ref.cast (ref $Invoke) (local.get $self)))
    (i32.add (i32.const 1) (call $size (struct.get $Invoke $argument (local.get $this)))))
  (func $Block.size (type $Size) (param $self (ref null $Node)) (result i32)
    (local $items (ref null $Nodes)) (local $i i32) (local $total i32)
    (local.set $items (struct.get $Block $items (ref.cast (ref $Block) (local.get $self))))
    (loop $next
      (local.set $total
        (i32.add
          (local.get $total)
          (call $size (array.get $Nodes (local.get $items) (local.get $i)))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $next (i32.lt_u (local.get $i) (array.len (local.get $items)))))
    (i32.add (local.get $total) (i32.const 1)))

  (func $num (param $value i32) (result (ref null $Node))
    (struct.new $Num (i32.const 1) (local.get $value)))
  (func $var (param $slot i32) (result (ref null $Node))
    (struct.new $Var (i32.const 3) (local.get $slot)))
  (func $assign (param $slot i32) (param $value (ref null $Node)) (result (ref null $Node))
    (struct.new $Assign (i32.const 5) (local.get $slot) (local.get $value)))
  (func $add (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 7) (local.get $left) (local.get $right)))
  (func $sub (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 9) (local.get $left) (local.get $right)))
  (func $mul (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 11) (local.get $left) (local.get $right)))
  (func $div (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 13) (local.get $left) (local.get $right)))
  (func $rem (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 15) (local.get $left) (local.get $right)))
  (func $less (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 17) (local.get $left) (local.get $right)))
  (func $while (param $left (ref null $Node)) (param $right (ref null $Node))
    (result (ref null $Node))
    (struct.new $Binary (i32.const 19) (local.get $left) (local.get $right)))
  (func $if (param $test (ref null $Node)) (param $yes (ref null $Node)) (param $no (ref null $Node))
    (result (ref null $Node))
    (struct.new $If (i32.const 21) (local.get $test) (local.get $yes) (local.get $no)))
  (func $block (param $items (ref null $Nodes)) (result (ref null $Node))
    (struct.new $Block (i32.const 23) (local.get $items)))
  (func $invoke (param $callee i32) (param $argument (ref null $Node)) (result (ref null $Node))
    (struct.new $Invoke (i32.const 25) (local.get $callee) (local.get $argument)))

  ;; Slot 0 of a frame is the argument; the others start at zero.
  (func $define
    ;; 0: the nth Fibonacci number.
    (array.set $Nodes
      (global.get $functions)
      (i32.const 0)
      (call $if
        (call $less (call $var (i32.const 0)) (call $num (i32.const 2)))
        (call $var (i32.const 0))
        (call $add
          (call $invoke
            (i32.const 0)
            (call $sub (call $var (i32.const 0)) (call $num (i32.const 1))))
          (call $invoke
            (i32.const 0)
            (call $sub (call $var (i32.const 0)) (call $num (i32.const 2)))))))
    ;; 1: the number of Collatz steps from n to 1.
    (array.set $Nodes
      (global.get $functions)
      (i32.const 1)
      (call $block
        (array.new_fixed $Nodes 2
          (call $while
            (call $less (call $num (i32.const 1)) (call $var (i32.const 0)))
            (call $block
              (array.new_fixed $Nodes 2
                (call $assign
                  (i32.const 0)
                  (call $if
                    (call $rem (call $var (i32.const 0)) (call $num (i32.const 2)))
                    (call $add
                      (call $mul (call $var (i32.const 0)) (call $num (i32.const 3)))
                      (call $num (i32.const 1)))
                    (call $div (call $var (i32.const 0)) (call $num (i32.const 2)))))
                (call $assign
                  (i32.const 1)
                  (call $add (call $var (i32.const 1)) (call $num (i32.const 1)))))))
          (call $var (i32.const 1)))))
    ;; 2: whether n has no proper divisor.
    (array.set $Nodes
      (global.get $functions)
      (i32.const 2)
      (call $block
        (array.new_fixed $Nodes 3
          (call $assign (i32.const 1) (call $num (i32.const 2)))
          (call $while
            (call $if
              (call $less
                (call $var (i32.const 0))
                (call $mul (call $var (i32.const 1)) (call $var (i32.const 1))))
              (call $num (i32.const 0))
              (call $rem (call $var (i32.const 0)) (call $var (i32.const 1))))
            (call $assign
              (i32.const 1)
              (call $add (call $var (i32.const 1)) (call $num (i32.const 1)))))
          (call $less
            (call $var (i32.const 0))
            (call $mul (call $var (i32.const 1)) (call $var (i32.const 1)))))))
    ;; 3: the sum of functions 1 and 2 from 1 to n, plus a Fibonacci number.
    (array.set $Nodes
      (global.get $functions)
      (i32.const 3)
      (call $block
        (array.new_fixed $Nodes 2
          (call $while
            (call $less (call $var (i32.const 1)) (call $var (i32.const 0)))
            (call $block
              (array.new_fixed $Nodes 2
                (call $assign
                  (i32.const 1)
                  (call $add (call $var (i32.const 1)) (call $num (i32.const 1))))
                (call $assign
                  (i32.const 2)
                  (call $add
                    (call $var (i32.const 2))
                    (call $add
                      (call $invoke (i32.const 1) (call $var (i32.const 1)))
                      (call $invoke (i32.const 2) (call $var (i32.const 1)))))))))
          (call $add
            (call $var (i32.const 2))
            (call $invoke (i32.const 0) (call $num (i32.const 27))))))))

  (func (export "main") (result i64)
    (local $round i32) (local $node (ref null $Node)) (local $sum i64)
    (loop $rounds
      (call $define)
      (local.set $node
        (call $invoke (i32.const 3) (call $num (i32.add (i32.const 12000) (local.get $round)))))
      (local.set $sum
        (i64.add
          (i64.mul (local.get $sum) (i64.const 1009))
          (i64.extend_i32_u
            (call_indirect $methods (type $Eval)
              (local.get $node)
              (ref.null none)
              (struct.get $Node $class (local.get $node))))))
      (local.set $sum
        (i64.add
          (local.get $sum)
          (i64.extend_i32_u
            (call $size
              (array.get $Nodes
                (global.get $functions)
                (i32.and (local.get $round) (i32.const 3)))))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 12))))
    (local.get $sum)))
;; result: 6538182434195118361
