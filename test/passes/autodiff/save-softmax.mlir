// RUN: neb-opt %s --neb-differentiate --neb-save-softmax --neb-outline-stages | FileCheck %s

!heads = tensor<1x2x5x4xf32>
!rows = tensor<1x5x2x4xf32>
neb.device @a data = owner
neb.route through [@a]
neb.variable weight @x in @a : !heads

// The result is kept once, as the model goes on with it.
// CHECK:      neb.stage forward
// CHECK:      neb.attention {{.*}} -> (tensor<1x2x5x4xf32>, tensor<2x1x2x5xf32>)
// CHECK:      neb.yield
// CHECK-NOT:  tensor<1x2x5x4xf32>
// CHECK:      neb.stage
// CHECK-NOT:  neb.attention %
// CHECK:      neb.attention_grad {{.*}} given
neb.graph train @g {
  %x = neb.read @x : !heads
  %y = neb.attention %x, %x, %x {scale = 0.5} : (!heads, !heads, !heads) -> !heads
  %rows = neb.transpose %y {permutation = array<i64: 0, 2, 1, 3>} : (!heads) -> !rows
  %square = neb.binary mul %rows, %rows : !rows
  neb.output "loss_sum" %square : !rows
}
