;; A priority scheduler in the manner of Richards: clock, worker, router and device tasks pass packets.
;; The class id is immutable; a method call is call_indirect at class id + method offset.
(module
  (rec
    (type $Object (sub (struct (field $class i32))))
    (type $Bytes (array (mut i8)))
    (type $Packet
      (sub final $Object (struct (field $class i32) (field $link (mut (ref null $Packet)))
      (field $address
        (mut i32)) (field $isWork i32) (field $value (mut i32)) (field $data (ref $Bytes)))))
    (type $Queue (struct (field $head (mut (ref null $Packet)))))
    (type $Control
      (struct (field $lower (ref null $Control)) (field $priority i32) (field $inbox (ref $Queue))
      (field $waiting (mut i32)) (field $held (mut i32)) (field $task (ref $Object))))
    (type $Controls (array (mut (ref null $Control))))
    (type $Clock (sub final $Object (struct (field $class i32)
      (field $ticks (mut i32)) (field $bits (mut i32)))))
    (type $Worker (sub final $Object (struct (field $class i32)
      (field $router (mut i32)) (field $letter (mut i32)))))
    (type $Router (sub final $Object (struct (field $class i32)
      (field $jobs (ref $Queue)) (field $slots (ref $Queue)))))
    (type $Device (sub final $Object (struct (field $class i32)
      (field $pending (mut (ref null $Packet))) (field $written (mut i32)))))
    (type $Run (func (param (ref null $Object) (ref null $Packet)) (result (ref null $Control))))
    (type $Digest (func (param (ref null $Object)) (result i32))))

  ;; Class ids: Clock 1, Worker 3, Router 5, Device 7, Packet 9. Offsets: run 0, digest 1.
  (table $methods 9 9 funcref)
  (elem (table $methods) (i32.const 1) func
    $Clock.run $Clock.digest $Worker.run $Worker.digest
    $Router.run $Router.digest $Device.run $Device.digest)

  ;; Addresses: clock 0, worker 1, routers 2 and 3, devices 4 and 5.
  (global $controls (ref $Controls) (array.new_default $Controls (i32.const 6)))
  (global $current (mut (ref null $Control)) (ref.null none))
  (global $address (mut i32) (i32.const 0))
  (global $sent (mut i32) (i32.const 0))
  (global $holds (mut i32) (i32.const 0))

  (func $append (param $queue (ref null $Queue)) (param $packet (ref null $Packet))
    (local $last (ref null $Packet))
    (struct.set $Packet $link (local.get $packet) (ref.null none))
    (local.set $last (struct.get $Queue $head (local.get $queue)))
    (if (ref.is_null (local.get $last))
      (then (struct.set $Queue $head (local.get $queue) (local.get $packet)) (return)))
    (block $end
      (loop $walk
        (local.set $last (br_on_null $end (struct.get $Packet $link (local.get $last))))
        (br $walk)))
    (struct.set $Packet $link (local.get $last) (local.get $packet)))

  (func $take (param $queue (ref null $Queue)) (result (ref null $Packet))
    (local $packet (ref null $Packet))
    (local.set $packet (struct.get $Queue $head (local.get $queue)))
    (if (i32.eqz (ref.is_null (local.get $packet)))
      (then
        (struct.set $Queue $head
          (local.get $queue)
          (struct.get $Packet $link (local.get $packet)))))
    (local.get $packet))

  (func $wait (result (ref null $Control))
    (struct.set $Control $waiting (global.get $current) (i32.const 1))
    (global.get $current))

  (func $hold (result (ref null $Control))
    (global.set $holds (i32.add (global.get $holds) (i32.const 1)))
    (struct.set $Control $held (global.get $current) (i32.const 1))
    (struct.get $Control $lower (global.get $current)))

  (func $preferred (param $other (ref null $Control)) (result (ref null $Control))
    (if (result (ref null $Control))
      (i32.gt_s
        (struct.get $Control $priority (local.get $other))
        (struct.get $Control $priority (global.get $current)))
      (then (local.get $other))
      (else (global.get $current))))

  (func $release (param $address i32) (result (ref null $Control))
    (local $target (ref null $Control))
    (local.set $target (array.get $Controls (global.get $controls) (local.get $address)))
    (struct.set $Control $held (local.get $target) (i32.const 0))
    (call $preferred (local.get $target)))

  ;; Delivers a packet and leaves the sender's address in it.
  (func $send (param $packet (ref null $Packet)) (result (ref null $Control))
    (local $target (ref null $Control))
    (local.set $target
      (array.get $Controls
        (global.get $controls)
        (struct.get $Packet $address (local.get $packet))))
    (global.set $sent (i32.add (global.get $sent) (i32.const 1)))
    (struct.set $Packet $address
      (local.get $packet)
      (struct.get $Control $priority (global.get $current)))
    (call $append (struct.get $Control $inbox (local.get $target)) (local.get $packet))
    (call $preferred (local.get $target)))

  (func $Clock.run (type $Run) (param $self (ref null $Object)) (param $packet (ref null $Packet))
    (result (ref null $Control))
    (local $this (ref $Clock)) (local $low i32)
    (local.set $this (ref.cast (ref $Clock) (local.get $self)))
    (struct.set $Clock $ticks
      (local.get $this)
      (i32.sub (struct.get $Clock $ticks (local.get $this)) (i32.const 1)))
    (if (i32.eqz (struct.get $Clock $ticks (local.get $this)))
      (then (return (call $hold))))
    (local.set $low (i32.and (struct.get $Clock $bits (local.get $this)) (i32.const 1)))
    (struct.set $Clock $bits
      (local.get $this)
      (i32.xor
        (i32.shr_u (struct.get $Clock $bits (local.get $this)) (i32.const 1))
        (i32.mul (local.get $low) (i32.const 0xb400))))
    (call $release (i32.add (i32.const 4) (local.get $low))))

  (func $Worker.run (type $Run) (param $self (ref null $Object)) (param $packet (ref null $Packet))
    (result (ref null $Control))
    (local $this (ref $Worker)) (local $i i32)
    (local.set $this (ref.cast (ref $Worker) (local.get $self)))
    (if (ref.is_null (local.get $packet))
      (then (return (call $wait))))
    (struct.set $Worker $router
      (local.get $this)
      (i32.xor (struct.get $Worker $router (local.get $this)) (i32.const 1)))
    (struct.set $Packet $address (local.get $packet) (struct.get $Worker $router (local.get $this)))
    (struct.set $Packet $value (local.get $packet) (i32.const 0))
    (loop $fill
      (struct.set $Worker $letter
        (local.get $this)
        (i32.rem_u
          (i32.add (struct.get $Worker $letter (local.get $this)) (i32.const 7))
          (i32.const 26)))
      (array.set $Bytes
        (struct.get $Packet $data (local.get $packet))
        (local.get $i)
        (i32.add (i32.const 97) (struct.get $Worker $letter (local.get $this))))
      (local.set $i (i32.add (local.get $i) (i32.const 1)))
      (br_if $fill
        (i32.lt_u (local.get $i) (array.len (struct.get $Packet $data (local.get $packet))))))
    (call $send (local.get $packet)))

  (func $Router.run (type $Run) (param $self (ref null $Object)) (param $packet (ref null $Packet))
    (result (ref null $Control))
    (local $this (ref $Router)) (local $job (ref null $Packet)) (local $slot (ref null $Packet))
    (local.set $this (ref.cast (ref $Router) (local.get $self)))
    (if (i32.eqz (ref.is_null (local.get $packet)))
      (then
        (if (struct.get $Packet $isWork (local.get $packet))
          (then (call $append (struct.get $Router $jobs (local.get $this)) (local.get $packet)))
          (else (call $append (struct.get $Router $slots (local.get $this)) (local.get $packet))))))
    (block $idle
      (local.set $job
        (br_on_null $idle (struct.get $Queue $head (struct.get $Router $jobs (local.get $this)))))
      (if
        (i32.ge_u
          (struct.get $Packet $value (local.get $job))
          (array.len (struct.get $Packet $data (local.get $job))))
        (then (return (call $send (call $take (struct.get $Router $jobs (local.get $this)))))))
      (local.set $slot
        (br_on_null $idle (call $take (struct.get $Router $slots (local.get $this)))))
      (struct.set $Packet $value
        (local.get $slot)
        (array.get_u $Bytes
          (struct.get $Packet $data (local.get $job))
          (struct.get $Packet $value (local.get $job))))
      (struct.set $Packet $value
        (local.get $job)
        (i32.add (struct.get $Packet $value (local.get $job)) (i32.const 1)))
      (return (call $send (local.get $slot))))
    (call $wait))

  (func $Device.run (type $Run) (param $self (ref null $Object)) (param $packet (ref null $Packet))
    (result (ref null $Control))
    (local $this (ref $Device))
    (local.set $this (ref.cast (ref $Device) (local.get $self)))
    (if (i32.eqz (ref.is_null (local.get $packet)))
      (then
        (struct.set $Device $pending (local.get $this) (local.get $packet))
        (struct.set $Device $written
          (local.get $this)
          (i32.add
            (i32.mul (struct.get $Device $written (local.get $this)) (i32.const 31))
            (struct.get $Packet $value (local.get $packet))))
        (return (call $hold))))
    (local.set $packet (struct.get $Device $pending (local.get $this)))
    (if (ref.is_null (local.get $packet))
      (then (return (call $wait))))
    (struct.set $Device $pending (local.get $this) (ref.null none))
    (call $send (local.get $packet)))

  (func $Clock.digest (type $Digest) (param $self (ref null $Object)) (result i32)
    (struct.get $Clock $bits (ref.cast (ref $Clock) (local.get $self))))
  (func $Worker.digest (type $Digest) (param $self (ref null $Object)) (result i32)
    (struct.get $Worker $letter (ref.cast (ref $Worker) (local.get $self))))
  (func $Router.digest (type $Digest) (param $self (ref null $Object)) (result i32)
    (ref.is_null
      (struct.get $Queue $head
        (struct.get $Router $jobs (ref.cast (ref $Router) (local.get $self))))))
  (func $Device.digest (type $Digest) (param $self (ref null $Object)) (result i32)
    (struct.get $Device $written (ref.cast (ref $Device) (local.get $self))))

  ;; Adds a task above all others, with some packets in its inbox.
  (func $spawn (param $task (ref $Object)) (param $packets i32) (param $from i32) (param $isWork i32)
    (local $inbox (ref $Queue))
    (local.set $inbox (struct.new_default $Queue))
    (global.set $current
      (struct.new $Control
        (global.get $current)
        (global.get $address)
        (local.get $inbox)
        (i32.ne (global.get $address) (i32.const 0))
        (i32.const 0)
        (local.get $task)))
    (array.set $Controls (global.get $controls) (global.get $address) (global.get $current))
    (global.set $address (i32.add (global.get $address) (i32.const 1)))
    (block $done
      (loop $next
        (br_if $done (i32.eqz (local.get $packets)))
        (call $append
          (local.get $inbox)
          (struct.new $Packet
            (i32.const 9)
            (ref.null none)
            (local.get $from)
            (local.get $isWork)
            (i32.const 0)
            (array.new_default $Bytes (i32.const 5))))
        (local.set $packets (i32.sub (local.get $packets) (i32.const 1)))
        (br $next))))

  (func $newRouter (result (ref $Object))
    (struct.new $Router (i32.const 5) (struct.new_default $Queue) (struct.new_default $Queue)))

  (func $schedule
    (local $control (ref $Control)) (local $packet (ref null $Packet)) (local $task (ref $Object))
    (block $done
      (loop $next
        (local.set $control (br_on_null $done (global.get $current)))
        (if
          (i32.or
            (struct.get $Control $held (local.get $control))
            (i32.and
              (struct.get $Control $waiting (local.get $control))
              (ref.is_null
                (struct.get $Queue $head (struct.get $Control $inbox (local.get $control))))))
          (then
            (global.set $current (struct.get $Control $lower (local.get $control)))
            (br $next)))
        (local.set $packet (ref.null none))
        (if (struct.get $Control $waiting (local.get $control))
          (then
            (local.set $packet (call $take (struct.get $Control $inbox (local.get $control))))
            (struct.set $Control $waiting (local.get $control) (i32.const 0))))
        (local.set $task (struct.get $Control $task (local.get $control)))
        (global.set $current
          (call_indirect $methods (type $Run)
            (local.get $task)
            (local.get $packet)
            (struct.get $Object $class (local.get $task))))
        (br $next))))

  (func (export "main") (result i64)
    (local $round i32) (local $i i32) (local $task (ref null $Object)) (local $sum i64)
    (loop $rounds
      (global.set $address (i32.const 0))
      (call $spawn
        (struct.new $Clock
          (i32.const 1)
          (i32.const 20000)
          (i32.add (local.get $round) (i32.const 1)))
        (i32.const 0)
        (i32.const 0)
        (i32.const 0))
      (call $spawn
        (struct.new $Worker (i32.const 3) (i32.const 2) (i32.const 0))
        (i32.const 3)
        (i32.const 1)
        (i32.const 1))
      (call $spawn (call $newRouter) (i32.const 3) (i32.const 4) (i32.const 0))
      (call $spawn (call $newRouter) (i32.const 3) (i32.const 5) (i32.const 0))
      (call $spawn
        (struct.new $Device (i32.const 7) (ref.null none) (i32.const 0))
        (i32.const 0)
        (i32.const 0)
        (i32.const 0))
      (call $spawn
        (struct.new $Device (i32.const 7) (ref.null none) (i32.const 0))
        (i32.const 0)
        (i32.const 0)
        (i32.const 0))
      (call $schedule)
      (local.set $i (i32.const 0))
      (loop $tasks
        (local.set $task
          (struct.get $Control $task (array.get $Controls (global.get $controls) (local.get $i))))
        (local.set $sum
          (i64.add
            (i64.mul (local.get $sum) (i64.const 1000003))
            (i64.extend_i32_u
              (call_indirect $methods (type $Digest)
                (local.get $task)
                (i32.add (struct.get $Object $class (local.get $task)) (i32.const 1))))))
        (local.set $i (i32.add (local.get $i) (i32.const 1)))
        (br_if $tasks (i32.lt_u (local.get $i) (i32.const 6))))
      (local.set $round (i32.add (local.get $round) (i32.const 1)))
      (br_if $rounds (i32.lt_u (local.get $round) (i32.const 600))))
    (i64.add (local.get $sum) (i64.extend_i32_u (i32.add (global.get $sent) (global.get $holds))))))
;; result: -3026229527071654253
