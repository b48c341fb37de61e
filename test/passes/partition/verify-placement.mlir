// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-verify-placement

// What has passed through a weight may leave.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    %w = neb.read @w : !t
    %i = neb.convert %a : (!t) -> tensor<4xi32>
    %r = neb.gather %w, %i {axis = 0} : (!t, tensor<4xi32>) -> !t
    neb.yield %r : !t
  }
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// So may a mask.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.yield %a : !t
  }
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// So may raw data, to a cloud that shares it.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = shared
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.yield %a : !t
  }
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// Arithmetic alone does not hide the data.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    %r = neb.unary tanh %a : !t
    neb.yield %r : !t
  }
  // expected-error @+1 {{data from "x" would reach cloud "far" without passing through a weight}}
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// Nor does standing beside a weight.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    %w = neb.read @w : !t
    %c = neb.compare lt %w, %w : !t
    %r = neb.select %c, %w, %a : !t
    neb.yield %r : !t
  }
  // expected-error @+1 {{data from "x" would reach cloud "far" without passing through a weight}}
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// Nor does a buffer.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.variable buffer @b : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    %b = neb.read @b : !t
    %r = neb.binary mul %a, %b : !t
    neb.yield %r : !t
  }
  // expected-error @+1 {{data from "x" would reach cloud "far" without passing through a weight}}
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

// Nor does a trip through a variable.
!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph update @g {
  %x = neb.input setting "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    %r = neb.read @w : !t
    neb.yield %r : !t
  }
  // expected-error @+1 {{in an update may send only single numbers}}
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  // expected-error @+1 {{is in @far, which does not own the data}}
  %x = neb.input data "x" in @far : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  // expected-error @+1 {{is on no device}}
  %x = neb.input data "x" : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  // expected-error @+1 {{is outside a stage}}
  %w = neb.read @w : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  // expected-error @+1 {{is in @far, but its operand is in @home; only a transfer changes device}}
  %0 = neb.stage forward "s" in @far (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.yield %a : !t
  }
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.yield %a : !t
  }
  // expected-error @+1 {{is in @far, but its operand is in @home}}
  %1 = neb.transfer %0 from @far to @home : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  // expected-error @+1 {{must send a stage's result}}
  %1 = neb.transfer %x from @home to @far : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.device @end data = none
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.yield %a : !t
  }
  // expected-error @+1 {{has no link from @home to @end}}
  %1 = neb.transfer %0 from @home to @end : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.variable weight @v in @far : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    // expected-error @+1 {{is in @home, but @v is not}}
    %r = neb.read @v : !t
    neb.yield %r : !t
  }
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.variable accumulator @sum in @home : !t
neb.graph train @g {
  %x = neb.input mask "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    neb.accumulate %a to @sum : !t
    neb.yield %a : !t
  }
  %1 = neb.stage forward "t" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    // expected-error @+1 {{adds to @sum as stage "s" does}}
    neb.accumulate %a to @sum : !t
    neb.yield %a : !t
  }
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable weight @w in @home : !t
neb.graph train @g {
  %x = neb.input data "x" in @home : !t
  %0 = neb.stage forward "s" in @home (%x) : (!t) -> !t {
  ^bb0(%a: !t):
    // Subtracting a learned mean hides nothing.
    %w = neb.read @w : !t
    %r = neb.binary sub %a, %w : !t
    neb.yield %r : !t
  }
  // expected-error @+1 {{data from "x" would reach cloud "far"}}
  %1 = neb.transfer %0 from @home to @far : !t
}

// -----

!t = tensor<4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.variable accumulator @sum in @home : !t
neb.graph train @g {
  neb.stage forward "s" in @home () : () -> () {
    // expected-error @+1 {{of @sum belongs in the update}}
    %r = neb.read @sum : !t
  }
}
