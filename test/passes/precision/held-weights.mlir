// RUN: neb-opt %s --neb-choose-storage --neb-differentiate --neb-add-update --neb-lower-precision \
// RUN:   --neb-outline-stages --neb-verify-placement | FileCheck %s
// RUN: grep -v "^neb.quantize_weights" %s | neb-opt --neb-choose-storage \
// RUN:   | FileCheck %s --check-prefix=FILED
// RUN: sed 's/32/24/g; s/f24/f32/g; s/i24/i32/g' %s | not neb-opt --neb-choose-storage 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NONE

// NONE: model.quantize is for frozen matrices whose rows are a multiple of

!m = tensor<32x32xf32>
!i = tensor<32xi32>
neb.device @a data = owner
neb.route through [@a]
neb.optimizer sgd
neb.quantize_weights {bits = 4 : i32}

// A table and the head never get fewer than 8 bits.
// CHECK: neb.variable frozen @table in @a storage int8 {{.*}} : tensor<32x34xi8>
// CHECK: neb.variable weight @w in @a {{[{]}}{{.*}} : tensor<32x32xf32>
// CHECK: neb.variable frozen @layer in @a storage int4 {{.*}} : tensor<32x18xi8>
// CHECK: neb.variable frozen @shift in @a {file_type = bf16} : tensor<32x32xf32>
// CHECK: neb.variable frozen @head in @a storage int8 : tensor<32x34xi8>
// FILED: @table in @a storage as_filed
// FILED: @w in @a {
// FILED: @layer in @a storage as_filed
// FILED: @shift in @a {
// FILED: @head in @a :
neb.variable frozen @table in @a {file_type = bf16} : !m
neb.variable weight @w in @a {file_type = bf16} : !m
neb.variable frozen @layer in @a {file_type = f16} : !m
neb.variable frozen @shift in @a {file_type = bf16} : !m
neb.variable frozen @head in @a : !m

// A lookup unpacks only its rows. The backward pass unpacks the weight again, and keeps no copy.
// CHECK: neb.stage forward
// CHECK:   %[[ROWS:.*]] = neb.gather {{.*}} -> tensor<32x34xi8>
// CHECK:   neb.unpack %[[ROWS]]
// CHECK: neb.stage weight_gradient
// CHECK:   %[[HELD:.*]] = neb.read @layer
// CHECK:   neb.unpack %[[HELD]] {bits = 4
neb.graph train @g {
  %ids = neb.input data "ids" in @a : !i
  %table = neb.read @table : !m
  %w = neb.read @w : !m
  %layer = neb.read @layer : !m
  %shift = neb.read @shift : !m
  %head = neb.read @head : !m
  %0 = neb.gather %table, %ids {axis = 0} : (!m, !i) -> !m
  %1 = neb.matmul %0, %w : (!m, !m) -> !m
  %2 = neb.matmul %1, %layer {transpose_rhs} : (!m, !m) -> !m
  %3 = neb.binary add %2, %shift : !m
  %4 = neb.matmul %3, %head : (!m, !m) -> !m
  %5 = neb.reduce sum %4 {axes = array<i64: 0, 1>} : (!m) -> tensor<1x1xf32>
  %loss = neb.reshape %5 : (tensor<1x1xf32>) -> tensor<f32>
  %targets = neb.constant dense<4.0> : tensor<f32>
  neb.output "loss_sum" %loss : tensor<f32>
  neb.output "targets" %targets : tensor<f32>
}
