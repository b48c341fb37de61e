// RUN: neb-opt %s --neb-place | FileCheck %s

!t = tensor<4x4xf32>
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.route through [@home, @far, @home] cuts ["middle", ""]

// CHECK: neb.variable weight @tied in @home
// CHECK: neb.variable frozen @middle in @far
// CHECK-NOT: @unused
neb.variable weight @tied : !t
neb.variable frozen @middle : !t
neb.variable weight @unused : !t

// CHECK-LABEL: neb.graph train @g
neb.graph train @g {
  // CHECK: neb.input data "x" in @home
  %x = neb.input data "x" : !t
  %mask = neb.input mask "mask" : !t
  %tied = neb.read @tied : !t
  %middle = neb.read @middle : !t
  %bias = neb.unary log %mask : !t
  // CHECK: neb.matmul {{.*}} {neb.place = #neb.place<0>
  %0 = neb.matmul %x, %tied : (!t, !t) -> !t
  // The mask's arithmetic is done again in each segment.
  // CHECK: neb.unary log {{.*}} {neb.place = #neb.place<0>
  %1 = neb.binary add %0, %bias : !t
  // CHECK: neb.matmul {{.*}} {neb.place = #neb.place<1>
  %2 = neb.matmul %1, %middle : (!t, !t) -> !t
  // CHECK: neb.unary log {{.*}} {neb.place = #neb.place<1>
  %3 = neb.binary add %2, %bias : !t
  // The tied weight's second use waits for the route to come home.
  // CHECK: neb.read @tied {neb.place = #neb.place<2>
  // CHECK: neb.matmul {{.*}} {neb.place = #neb.place<2>
  %4 = neb.matmul %3, %tied : (!t, !t) -> !t
  neb.output "y" %4 : !t
}
