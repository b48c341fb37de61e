// RUN: neb-opt %s --neb-chunk-logits --neb-differentiate --neb-outline-stages | FileCheck %s

!logits = tensor<20x1024xf32>
neb.device @a data = owner
neb.route through [@a]
neb.variable weight @states in @a : tensor<20x8xf32>
neb.variable frozen @head in @a : tensor<1024x8xf32>

// A frozen head has no gradient that could wait, so even one chunk goes to the backward pass.
// CHECK-LABEL: neb.graph train @g
// CHECK-NOT:   x1024xf32
// CHECK:       neb.stage weight_gradient
// CHECK:       neb.matmul {{.*}}neb.zero_tail{{.*}} -> tensor<20x1024xf32>
// CHECK:       neb.unary tanh
// CHECK:       neb.cross_entropy
neb.graph train @g {
  %labels = neb.input data "labels" in @a : tensor<20xi64>
  %0 = neb.read @states : tensor<20x8xf32>
  %head = neb.read @head : tensor<1024x8xf32>
  %1 = neb.matmul %0, %head {transpose_rhs} : (tensor<20x8xf32>, tensor<1024x8xf32>) -> !logits
  %cap = neb.constant dense<30.0> : !logits
  %2 = neb.binary div %1, %cap : !logits
  %3 = neb.unary tanh %2 : !logits
  %4 = neb.binary mul %3, %cap : !logits
  %5 = neb.cross_entropy %4, %labels : (!logits, tensor<20xi64>) -> tensor<20xf32>
  neb.output "loss_sum" %5 : tensor<20xf32>
}
