// RUN: neb-opt %s --split-input-file --neb-schedule | FileCheck %s

neb.cloud @a data = owner
neb.cloud @b data = none
neb.link @a, @b
// On a fast link, two micro-batches for each segment.
// CHECK: neb.schedule {in_flight = 4 : i64, micro_batches = 16
neb.schedule {micro_batches = 16}
neb.graph train @g {
  // CHECK: "forward.0" {{.*}}priority = 11
  neb.stage forward "forward.0" in @a () : () -> () {}
  // CHECK: "forward.1" {{.*}}priority = 10
  neb.stage forward "forward.1" in @b () : () -> () {}
  // CHECK: "input_gradient.1" {{.*}}priority = 5
  neb.stage input_gradient "input_gradient.1" in @b () : () -> () {}
  // CHECK: "weight_gradient.1" {{.*}}priority = 12
  neb.stage weight_gradient "weight_gradient.1" in @b () : () -> () {}
}

// -----

// One cloud has no waits to fill.
// CHECK: neb.schedule {in_flight = 1 : i64, micro_batches = 16
neb.cloud @a data = owner
neb.schedule {micro_batches = 16}
neb.graph train @g {
  neb.stage forward "forward.0" in @a () : () -> () {}
}
