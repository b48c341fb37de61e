// RUN: cat %s %S/../plan/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-place --neb-differentiate --neb-recompute | FileCheck %s

// The forward pass has five products. Those between the kept results run again, as late as can be.
// CHECK-LABEL: neb.graph train
// CHECK-COUNT-5: neb.matmul {{.*}} {neb.place = #neb.place<0>}
// CHECK: neb.accumulate {{.*}} to @bias.gradient
// CHECK: neb.accumulate {{.*}} to @head.gradient
// CHECK: neb.matmul {{%[0-9]+}}, {{%[0-9]+}} {neb.place = #neb.place<0, input_gradient>} : (tensor<64x512xf32>, tensor<512x512xf32>)
// CHECK: neb.accumulate {{.*}} to @layer.0.gradient
neb.device @home data = owner {recompute}
neb.route through [@home] cuts []
