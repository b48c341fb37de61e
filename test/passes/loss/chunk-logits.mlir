// RUN: neb-opt %s --neb-chunk-logits --neb-differentiate --neb-outline-stages | FileCheck %s

!w = tensor<1024x8xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b
neb.route through [@b, @a]
neb.variable weight @states in @b : tensor<600x8xf32>
neb.variable weight @head in @a : !w

// No logits are made before the backward pass, and none wait for a later stage.
// CHECK-LABEL: neb.graph train @g
// CHECK-NOT:   x1024xf32
// CHECK:       neb.stage input_gradient "input_gradient.1"
// CHECK:       neb.matmul {{.*}}neb.zero_tail{{.*}} -> tensor<300x1024xf32>
// CHECK:       neb.cross_entropy
// CHECK:       neb.matmul {{.*}}neb.zero_tail{{.*}} -> tensor<300x8xf32>
// CHECK:       neb.matmul {{.*}}neb.zero_tail{{.*}} -> tensor<1024x8xf32>
// CHECK:       neb.matmul {{.*}} -> tensor<300x1024xf32>
// CHECK:       neb.accumulate {{.*}} to @head.gradient.1
// CHECK:       neb.output "loss_sum"
neb.graph train @g {
  %labels = neb.input data "labels" in @a : tensor<600xi64>
  %0 = neb.read @states : tensor<600x8xf32>
  %1 = neb.transfer %0 from @b to @a {neb.place = #neb.place<1>} : tensor<600x8xf32>
  %head = neb.read @head {neb.place = #neb.place<1>} : !w
  %2 = neb.matmul %1, %head {neb.place = #neb.place<1>, transpose_rhs}
      : (tensor<600x8xf32>, !w) -> tensor<600x1024xf32>
  %3 = neb.cross_entropy %2, %labels {neb.place = #neb.place<1>}
      : (tensor<600x1024xf32>, tensor<600xi64>) -> tensor<600xf32>
  neb.output "loss_sum" %3 {neb.place = #neb.place<1>} : tensor<600xf32>
}
