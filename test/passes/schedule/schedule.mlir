// RUN: neb-opt %s --neb-schedule | FileCheck %s
// RUN: sed 's/schedule auto/schedule gpipe/' %s | neb-opt --neb-schedule | FileCheck %s --check-prefix=GPIPE

neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b
neb.schedule auto {micro_batches = 16}
neb.graph train @g {
  // CHECK: "forward.0" {{.*}}{priority = 11 : i64}
  // GPIPE: "forward.0" {{.*}}{priority = 3 : i64}
  neb.stage forward "forward.0" in @a () : () -> () {}
  // CHECK: "forward.1" {{.*}}{priority = 10 : i64}
  neb.stage forward "forward.1" in @b () : () -> () {}
  // CHECK: "input_gradient.1" {{.*}}{priority = 5 : i64}
  // GPIPE: "input_gradient.1" {{.*}}{priority = 5 : i64, yields}
  neb.stage input_gradient "input_gradient.1" in @b () : () -> () {}
  // CHECK: "weight_gradient.1" {{.*}}{priority = 12 : i64}
  neb.stage weight_gradient "weight_gradient.1" in @b () : () -> () {}
}
