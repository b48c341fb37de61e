// RUN: neb-opt %s --neb-place | FileCheck %s

!t = tensor<4x4xf32>
neb.device @home data = owner
neb.device @far data = shared
neb.link @home, @far
neb.route through [@home, @far] cuts ["middle"]

// A frozen weight stands in each cloud that uses it, under one name in files.
// CHECK: neb.variable frozen @tied in @home
// CHECK: neb.variable frozen @"tied@far" in @far {stored_name = "tied"}
neb.variable frozen @tied : !t
neb.variable weight @middle : !t

neb.graph train @g {
  %x = neb.input data "x" : !t
  %tied = neb.read @tied : !t
  %middle = neb.read @middle : !t
  // CHECK: neb.read @tied {neb.place = #neb.place<0>
  %0 = neb.matmul %x, %tied : (!t, !t) -> !t
  %1 = neb.matmul %0, %middle : (!t, !t) -> !t
  // CHECK: neb.read @"tied@far" {neb.place = #neb.place<1>
  %2 = neb.matmul %1, %tied : (!t, !t) -> !t
  neb.output "y" %2 : !t
}
