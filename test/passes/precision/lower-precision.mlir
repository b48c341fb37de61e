// RUN: neb-opt %s --split-input-file --neb-choose-storage --neb-differentiate --neb-add-update \
// RUN:   --neb-lower-precision --neb-outline-stages --neb-verify-placement | FileCheck %s

!m = tensor<4x4xf32>
!i = tensor<4xi32>
module {
  neb.device @a data = owner {precision = #neb.precision<bf16>}
  neb.route through [@a]
  neb.optimizer sgd
  // CHECK: neb.variable frozen @table in @a storage rounded : tensor<4x4xbf16>
  neb.variable frozen @table in @a : !m
  // CHECK: neb.variable weight @w in @a storage with_rounded_copy{{.*}} : tensor<4x4xf32>
  // CHECK: neb.variable state @w.bf16 in @a storage rounded {of = "w"} : tensor<4x4xbf16>
  neb.variable weight @w in @a : !m
  // A weight that is also used in another way keeps its digits.
  // CHECK: neb.variable frozen @shift in @a : tensor<4x4xf32>
  neb.variable frozen @shift in @a : !m

  // The first product's factor and the input of GELU are saved rounded; nothing else is saved.
  // CHECK:     neb.stage forward {{.*}} -> (tensor<4x4xbf16>, tensor<4x4xbf16>) {
  // CHECK:     neb.gather {{.*}} -> tensor<4x4xbf16>
  // CHECK-NOT: neb.read @w :
  // CHECK:     neb.read @w.bf16
  // CHECK:     neb.matmul {{.*}} : (tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xf32>
  // A product without a weight stays as it is.
  // CHECK:     neb.matmul {{.*}} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  // CHECK:     neb.stage weight_gradient
  // CHECK:     neb.accumulate {{.*}} to @w.gradient.0 : tensor<4x4xf32>
  // CHECK:     neb.stage update
  // CHECK:     %[[ROUNDED:.*]] = neb.convert %[[NEW:.*]] : (tensor<4x4xf32>) -> tensor<4x4xbf16>
  // CHECK:     neb.write %[[ROUNDED]] to @w.bf16
  // CHECK:     neb.write %[[NEW]] to @w :
  neb.graph train @g {
    %ids = neb.input data "ids" in @a : !i
    %angles = neb.input data "angles" in @a : !m
    %table = neb.read @table : !m
    %w = neb.read @w : !m
    %shift = neb.read @shift : !m
    %0 = neb.gather %table, %ids {axis = 0} : (!m, !i) -> !m
    %1 = neb.matmul %0, %w : (!m, !m) -> !m
    %2 = neb.gelu %1 : !m
    %3 = neb.matmul %2, %table : (!m, !m) -> !m
    %4 = neb.matmul %3, %shift : (!m, !m) -> !m
    %5 = neb.binary add %4, %shift : !m
    %6 = neb.matmul %angles, %angles : (!m, !m) -> !m
    %7 = neb.binary add %5, %6 : !m
    %8 = neb.reduce sum %7 {axes = array<i64: 0, 1>} : (!m) -> tensor<1x1xf32>
    %loss = neb.reshape %8 : (tensor<1x1xf32>) -> tensor<f32>
    %targets = neb.constant dense<4.0> : tensor<f32>
    neb.output "loss_sum" %loss : tensor<f32>
    neb.output "targets" %targets : tensor<f32>
  }
}

// -----

// CHECK-LABEL: #neb.precision<tf32>
// CHECK-NOT:   bf16
!m = tensor<1x1xf32>
module {
  neb.device @a data = owner {precision = #neb.precision<tf32>}
  neb.route through [@a]
  neb.optimizer sgd
  neb.variable weight @w in @a : !m
  neb.graph train @g {
    %w = neb.read @w : !m
    %0 = neb.matmul %w, %w : (!m, !m) -> !m
    %loss = neb.reshape %0 : (!m) -> tensor<f32>
    %targets = neb.constant dense<1.0> : tensor<f32>
    neb.output "loss_sum" %loss : tensor<f32>
    neb.output "targets" %targets : tensor<f32>
  }
}
