;; Pattern matching over random expression trees: constant folding, substitution and evaluation.
;; Cases are subtypes, told apart by br_on_cast, ref.test or an immutable tag; the variant's
;; hash method goes through the table at tag + 1.
(module
  (rec
    (type $Expr (sub (struct (field $tag i32))))
    (type $Lit (sub final $Expr (struct (field $tag i32) (field $value i32))))
    (type $Var (sub final $Expr (struct (field $tag i32) (field $index i32))))
    (type $Neg (sub final $Expr (struct (field $tag i32) (field $inner (ref $Expr)))))
    (type $Pair
      (sub $Expr (struct (field $tag i32) (field $left (ref $Expr)) (field $right (ref $Expr)))))
    (type $Add
      (sub final $Pair
        (struct (field $tag i32) (field $left (ref $Expr)) (field $right (ref $Expr)))))
    (type $Mul
      (sub final $Pair
        (struct (field $tag i32) (field $left (ref $Expr)) (field $right (ref $Expr)))))
    (type $Cond (sub final $Expr (struct (field $tag i32)
      (field $test (ref $Expr)) (field $yes (ref $Expr)) (field $no (ref $Expr)))))
    (type $Values (array (mut i32)))
    (type $Hash (func (param anyref) (result i32))))

  ;; Tags: Lit 0, Var 1, Neg 2, Add 3, Mul 4, Cond 5.
  (table $methods 7 7 funcref)
  (elem
    (table $methods)
    (i32.const 1) func $Lit.hash $Var.hash $Neg.hash $Add.hash $Mul.hash $Cond.hash)

  (global $seed (mut i32) (i32.const 20240611))
  (func $random (param $bound i32) (result i32)
    (global.set $seed
      (i32.add (i32.mul (global.get $seed) (i32.const 1664525)) (i32.const 1013904223)))
    (i32.rem_u (i32.shr_u (global.get $seed) (i32.const 8)) (local.get $bound)))

  (func $hash (param $e (ref $Expr)) (result i32)
    (call_indirect $methods (type $Hash)
      (local.get $e)
      (i32.add (struct.get $Expr $tag (local.get $e)) (i32.const 1))))
  (func $mix (param $h i32) (param $e (ref $Expr)) (result i32)
    (i32.add (i32.mul (local.get $h) (i32.const 8191)) (call $hash (local.get $e))))
  (func $Lit.hash (type $Hash) (param $self anyref) (result i32)
    (struct.get $Lit $value (ref.cast (ref $Lit) (local.get $self))))
  (func $Var.hash (type $Hash) (param $self anyref) (result i32)
    (i32.add (i32.const 977) (struct.get $Var $index (ref.cast (ref $Var) (local.get $self)))))
  (func $Neg.hash (type $Hash) (param $self anyref) (result i32)
    (call $mix (i32.const 2) (struct.get $Neg $inner (ref.cast (ref $Neg) (local.get $self)))))
  (func $Add.hash (type $Hash) (param $self anyref) (result i32)
    (local $this (ref $Add))
    (local.set $this (ref.cast (ref $Add) (local.get $self)))
    (call $mix
      (call $mix (i32.const 3) (struct.get $Add $left (local.get $this)))
      (struct.get $Add $right (local.get $this))))
  (func $Mul.hash (type $Hash) (param $self anyref) (result i32)
    (local $this (ref $Mul))
    (local.set $this (ref.cast (ref $Mul) (local.get $self)))
    (call $mix
      (call $mix (i32.const 4) (struct.get $Mul $left (local.get $this)))
      (struct.get $Mul $right (local.get $this))))
  (func $Cond.hash (type $Hash) (param $self anyref) (result i32)
    (local $this (ref $Cond))
    (local.set $this (ref.cast (ref $Cond) (local.get $self)))
    (call $mix
      (call $mix
        (call $mix (i32.const 5) (struct.get $Cond $test (local.get $this)))
        (struct.get $Cond $yes (local.get $this)))
      (struct.get $Cond $no (local.get $this))))

  (func $generate (param $depth i32) (result (ref $Expr))
    (local $pick i32)
    (if (i32.eqz (local.get $depth))
      (then
        (if (call $random (i32.const 3))
          (then (return (struct.new $Var (i32.const 1) (call $random (i32.const 4))))))
        (return (struct.new $Lit (i32.const 0) (call $random (i32.const 5))))))
    (local.set $depth (i32.sub (local.get $depth) (i32.const 1)))
    (local.set $pick (call $random (i32.const 10)))
    (if (i32.lt_u (local.get $pick) (i32.const 5))
      (then
        (return
          (struct.new $Add
            (i32.const 3)
            (call $generate (local.get $depth))
            (call $generate (local.get $depth))))))
    (if (i32.lt_u (local.get $pick) (i32.const 8))
      (then
        (return
          (struct.new $Mul
            (i32.const 4)
            (call $generate (local.get $depth))
            (call $generate (local.get $depth))))))
    (if (i32.eq (local.get $pick) (i32.const 8))
      (then (return (struct.new $Neg (i32.const 2) (call $generate (local.get $depth))))))
    (struct.new $Cond
      (i32.const 5)
      (call $generate (i32.shr_u (local.get $depth) (i32.const 1)))
      (call $generate (local.get $depth))
      (call $generate (local.get $depth))))

  (func $valueOf (param $e (ref $Expr)) (result i32)
    (struct.get $Lit $value (ref.cast (ref $Lit) (local.get $e))))

  (func $isLit (param $e (ref $Expr)) (param $value i32) (result i32)
    (if (result i32) (ref.test (ref $Lit) (local.get $e))
      (then (i32.eq (call $valueOf (local.get $e)) (local.get $value)))
      (else (i32.const 0))))

  (func $neg (param $e (ref $Expr)) (result (ref $Expr))
    (if (ref.test (ref $Lit) (local.get $e))
      (then
        (return
          (struct.new $Lit (i32.const 0) (i32.sub (i32.const 0) (call $valueOf (local.get $e)))))))
    (if (ref.test (ref $Neg) (local.get $e))
      (then (return (struct.get $Neg $inner (ref.cast (ref $Neg) (local.get $e))))))
    (struct.new $Neg (i32.const 2) (local.get $e)))

  ;; Sums and products keep their literal on the left.
  (func $add (param $a (ref $Expr)) (param $b (ref $Expr)) (result (ref $Expr))
    (local $sum (ref $Add))
    (if (ref.test (ref $Lit) (local.get $b))
      (then
        (if (ref.test (ref $Lit) (local.get $a))
          (then
            (return
              (struct.new $Lit
                (i32.const 0)
                (i32.add (call $valueOf (local.get $a)) (call $valueOf (local.get $b)))))))
        (return (call $add (local.get $b) (local.get $a)))))
    (if (call $isLit (local.get $a) (i32.const 0))
      (then (return (local.get $b))))
    (if (i32.and (ref.test (ref $Lit) (local.get $a)) (ref.test (ref $Add) (local.get $b)))
      (then
        (local.set $sum (ref.cast (ref $Add) (local.get $b)))
        (if (ref.test (ref $Lit) (struct.get $Add $left (local.get $sum)))
          (then
            (return
              (call $add
                (call $add (local.get $a) (struct.get $Add $left (local.get $sum)))
                (struct.get $Add $right (local.get $sum))))))))
    (struct.new $Add (i32.const 3) (local.get $a) (local.get $b)))

  (func $mul (param $a (ref $Expr)) (param $b (ref $Expr)) (result (ref $Expr))
    (if (ref.test (ref $Lit) (local.get $b))
      (then
        (if (ref.test (ref $Lit) (local.get $a))
          (then
            (return
              (struct.new $Lit
                (i32.const 0)
                (i32.mul (call $valueOf (local.get $a)) (call $valueOf (local.get $b)))))))
        (return (call $mul (local.get $b) (local.get $a)))))
    (if (call $isLit (local.get $a) (i32.const 0))
      (then (return (local.get $a))))
    (if (call $isLit (local.get $a) (i32.const 1))
      (then (return (local.get $b))))
    (if (ref.test (ref $Neg) (local.get $a))
      (then
        (return
          (call $neg
            (call $mul
              (struct.get $Neg $inner (ref.cast (ref $Neg) (local.get $a)))
              (local.get $b))))))
    (struct.new $Mul (i32.const 4) (local.get $a) (local.get $b)))

  ;; Replaces a variable and folds what becomes constant.
  (func $substitute (param $e (ref $Expr)) (param $index i32) (param $by (ref $Expr))
    (result (ref $Expr))
    (local $pair (ref $Pair)) (local $cond (ref $Cond)) (local $a (ref $Expr)) (local $b (ref $Expr))
    (local.set $pair (block $isPair (result (ref $Pair))
      (local.set $cond (block $isCond (result (ref $Cond))
        (local.set $a (struct.get $Neg $inner (block $isNeg (result (ref $Neg))
          (if (i32.eq (local.get $index) (struct.get $Var $index (block $isVar (result (ref $Var))
                (local.get $e)
                (br_on_cast $isPair (ref $Expr) (ref $Pair))
                (br_on_cast $isVar (ref $Expr) (ref $Var))
                (br_on_cast $isNeg (ref $Expr) (ref $Neg))
                (br_on_cast $isCond (ref $Expr) (ref $Cond))
                (return))))
            (then (return (local.get $by))))
          (return (local.get $e)))))
        (return (call $neg (call $substitute (local.get $a) (local.get $index) (local.get $by))))))
      (local.set $a
        (call $substitute
          (struct.get $Cond $test (local.get $cond))
          (local.get $index)
          (local.get $by)))
      (if (ref.test (ref $Lit) (local.get $a))
        (then
          (if (i32.gt_s (call $valueOf (local.get $a)) (i32.const 0))
            (then
              (return
                (call $substitute
                  (struct.get $Cond $yes (local.get $cond))
                  (local.get $index)
                  (local.get $by)))))
          (return
            (call $substitute
              (struct.get $Cond $no (local.get $cond))
              (local.get $index)
              (local.get $by)))))
      (return
        (struct.new $Cond
          (i32.const 5)
          (local.get $a)
          (call $substitute
            (struct.get $Cond $yes (local.get $cond))
            (local.get $index)
            (local.get $by))
          (call $substitute
            (struct.get $Cond $no (local.get $cond))
            (local.get $index)
            (local.get $by))))))
    (local.set $a
      (call $substitute
        (struct.get $Pair $left (local.get $pair))
        (local.get $index)
        (local.get $by)))
    (local.set $b
      (call $substitute
        (struct.get $Pair $right (local.get $pair))
        (local.get $index)
        (local.get $by)))
    (if (result (ref $Expr)) (ref.test (ref $Add) (local.get $pair))
      (then (call $add (local.get $a) (local.get $b)))
      (else (call $mul (local.get $a) (local.get $b)))))

  (func $eval (param $e (ref $Expr)) (param $env (ref $Values)) (result i32)
    (local $add (ref $Add)) (local $mul (ref $Mul)) (local $cond (ref $Cond))
    (block $isCond
      (block $isMul
        (block $isAdd
          (block $isNeg
            (block $isVar
              (block $isLit
                (br_table $isLit $isVar $isNeg $isAdd $isMul $isCond
                  (struct.get $Expr $tag (local.get $e))))
              (return (call $valueOf (local.get $e))))
            (return
              (array.get $Values
                (local.get $env)
                (struct.get $Var $index (ref.cast (ref $Var) (local.get $e))))))
          (return
            (i32.sub
              (i32.const 0)
              (call $eval
                (struct.get $Neg $inner (ref.cast (ref $Neg) (local.get $e)))
                (local.get $env)))))
        (local.set $add (ref.cast (ref $Add) (local.get $e)))
        (return
          (i32.add
            (call $eval (struct.get $Add $left (local.get $add)) (local.get $env))
            (call $eval (struct.get $Add $right (local.get $add)) (local.get $env)))))
      (local.set $mul (ref.cast (ref $Mul) (local.get $e)))
      (return
        (i32.mul
          (call $eval (struct.get $Mul $left (local.get $mul)) (local.get $env))
          (call $eval (struct.get $Mul $right (local.get $mul)) (local.get $env)))))
    (local.set $cond (ref.cast (ref $Cond) (local.get $e)))
    (if (result i32)
      (i32.gt_s
        (call $eval (struct.get $Cond $test (local.get $cond)) (local.get $env))
        (i32.const 0))
      (then (call $eval (struct.get $Cond $yes (local.get $cond)) (local.get $env)))
      (else (call $eval (struct.get $Cond $no (local.get $cond)) (local.get $env)))))

  (func (export "main") (result i64)
    (local $round i32) (local $i i32) (local $value i32) (local $sum i64)
    (local $e (ref $Expr)) (local $env (ref $Values))
    (loop $rounds
      (local.set $e (call $generate (i32.const 10)))
      (local.set $env
        (array.new_fixed $Values 4
          (call $random (i32.const 7))
          (call $random (i32.const 7))
          (call $random (i32.const 7))
          (call $random (i32.const 7))))
      (local.set $value (call $eval (local.get $e) (local.get $env)))
      (local.set $i (i32.const 0))
      (loop $variables
        (local.set $e
          (call $substitute
            (local.get $e)
            (local.get $i)
            (struct.new $Lit (i32.const 0) (array.get $Values (local.get $env) (local.get $i)))))
        ;; Folding must keep the value.
        (if (i32.ne (local.get $value) (call $eval (local.get $e) (local.get $env)))
          (then (unreachable)))
        (local.set $sum
          (i64.add
            (i64.mul (local.get $sum) (i64.const 31))
            (i64.extend_i32_u (call $hash (local.get $e)))))
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $variables (i32.lt_u (local.get $i) (i32.const 4))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 11000))))
    (local.get $sum)))
;; result: 3426119817247226895
