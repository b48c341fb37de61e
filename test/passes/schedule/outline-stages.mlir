// RUN: neb-opt %s --neb-outline-stages | FileCheck %s

!t = tensor<4x4xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b
neb.route through [@a, @b]
neb.variable weight @w in @a : !t
neb.variable accumulator @sum in @a : !t

// CHECK-LABEL: neb.graph train @g
// CHECK-NOT:  "unused"
// CHECK:      %[[FIRST:.*]]:2 = neb.stage forward "forward.0" in @a
// CHECK-NEXT: ^bb0(%[[MASK:.*]]: tensor<4x4xf32>, %{{.*}}: tensor<4x4xf32>):
// CHECK:        neb.yield %[[MASK]],
// CHECK:      neb.transfer %[[FIRST]]#0 from @a to @b
// CHECK:      neb.stage forward "forward.1" in @b
// CHECK:      neb.stage input_gradient "input_gradient.1" in @b
// The first segment's two backward phases are one stage, which repeats the view.
// CHECK:      neb.stage weight_gradient "weight_gradient.0" in @a (%{{.*}}, %[[FIRST]]#1)
// CHECK:        neb.transpose
// CHECK:        neb.binary mul
// CHECK:        neb.accumulate
// CHECK-NOT:  neb.stage
neb.graph train @g {
  %x = neb.input data "x" in @a : !t
  %unused = neb.input data "unused" in @a : !t
  %mask = neb.input mask "mask" in @a : !t
  %sent = neb.transfer %mask from @a to @b {neb.place = #neb.place<1>} : !t
  %w = neb.read @w : !t
  %0 = neb.matmul %x, %w : (!t, !t) -> !t
  %view = neb.transpose %0 {permutation = array<i64: 1, 0>} : (!t) -> !t
  %1 = neb.transfer %0 from @a to @b {neb.place = #neb.place<1>} : !t
  %2 = neb.binary add %1, %sent {neb.place = #neb.place<1>} : !t
  %3 = neb.gelu %2 {neb.place = #neb.place<1, input_gradient>} : !t
  %4 = neb.transfer %3 from @b to @a {neb.place = #neb.place<0, input_gradient>} : !t
  %5 = neb.binary mul %4, %view {neb.place = #neb.place<0, input_gradient>} : !t
  neb.accumulate %5 to @sum {neb.place = #neb.place<0, weight_gradient>} : !t
}
