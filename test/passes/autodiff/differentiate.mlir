// The rules' arithmetic is tested against finite differences; this tests where their ops stand.
// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-differentiate | FileCheck %s

!m = tensor<4x4xf32>
!v = tensor<4xf32>
neb.device @a data = owner
neb.device @b data = none
// CHECK: neb.variable accumulator @first.gradient.0 in @a {of = "first"}
// CHECK-NOT: @frozen.gradient
neb.variable weight @first in @a : !m
neb.variable frozen @frozen in @b : !m
neb.variable weight @scale in @b : !v
neb.variable weight @second in @b : !m

// CHECK-LABEL: neb.graph train @g
// CHECK:     neb.output "loss_sum"
// CHECK:     neb.matmul {{.*}} {neb.place = #neb.place<1, input_gradient>, transpose_rhs}
// CHECK:     neb.matmul {{.*}} {neb.place = #neb.place<1, weight_gradient>, transpose_lhs}
// CHECK-NOT: transpose_lhs
// CHECK:     neb.transfer {{.*}} from @b to @a {neb.place = #neb.place<0, input_gradient>
// CHECK-NOT: transpose_rhs
// CHECK:     neb.accumulate {{.*}} to @second.gradient.1 {neb.place = #neb.place<1, weight_gradient>
// CHECK:     neb.accumulate {{.*}} to @scale.gradient.1 {neb.place = #neb.place<1, input_gradient>
// CHECK:     neb.accumulate {{.*}} to @first.gradient.0 {neb.place = #neb.place<0, weight_gradient>
neb.graph train @g {
  %x = neb.input data "x" in @a : !m
  %first = neb.read @first : !m
  %frozen = neb.read @frozen {neb.place = #neb.place<1>} : !m
  %scale = neb.read @scale {neb.place = #neb.place<1>} : !v
  %second = neb.read @second {neb.place = #neb.place<1>} : !m
  %0 = neb.matmul %x, %first : (!m, !m) -> !m
  %1 = neb.transfer %0 from @a to @b {neb.place = #neb.place<1>} : !m
  %2 = neb.matmul %1, %frozen {neb.place = #neb.place<1>} : (!m, !m) -> !m
  %3 = neb.rms_norm %2, %scale {epsilon = 0.1, neb.place = #neb.place<1>} : (!m, !v) -> !m
  %4 = neb.matmul %3, %second {neb.place = #neb.place<1>} : (!m, !m) -> !m
  neb.output "loss_sum" %4 {neb.place = #neb.place<1>} : !m
}

// -----

neb.variable weight @w : tensor<4xf32>
neb.graph train @g {
  %w = neb.read @w : tensor<4xf32>
  // expected-error @+1 {{training needs the gradient of neb.narrow, which has none}}
  %0 = neb.narrow %w : (tensor<4xf32>) -> tensor<4xf16>
  neb.output "loss_sum" %0 : tensor<4xf16>
}

// -----

neb.variable frozen @w : tensor<f32>
neb.graph train @g {
  %w = neb.read @w : tensor<f32>
  // expected-error @+1 {{nothing can train}}
  neb.output "loss_sum" %w : tensor<f32>
}
