// RUN: neb-opt %s --neb-hoist-slices | FileCheck %s

!all = tensor<2x8x4xf32>
!one = tensor<2x1x4xf32>
neb.variable weight @w : tensor<4x4xf32>

// CHECK-LABEL: @first_position
// CHECK:   %[[ONE:.*]] = neb.slice
// CHECK:   neb.matmul %[[ONE]], {{.*}} -> tensor<2x1x4xf32>
// CHECK:   neb.gelu {{.*}} : tensor<2x1x4xf32>
// CHECK-NOT: neb.slice
neb.graph train @first_position {
  %x = neb.input data "x" : !all
  %w = neb.read @w : tensor<4x4xf32>
  %0 = neb.matmul %x, %w : (!all, tensor<4x4xf32>) -> !all
  %1 = neb.gelu %0 : !all
  %2 = neb.slice %1 {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!all) -> !one
  neb.output "y" %2 : !one
}

// CHECK-LABEL: @needed_whole
// CHECK:   neb.gelu {{.*}} : tensor<2x8x4xf32>
neb.graph train @needed_whole {
  %x = neb.input data "x" : !all
  %0 = neb.gelu %x : !all
  %1 = neb.slice %0 {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!all) -> !one
  neb.output "y" %1 : !one
  neb.output "z" %0 : !all
}

// CHECK-LABEL: @normalised_axis
// CHECK:   neb.softmax {{.*}} : tensor<2x8x4xf32>
neb.graph train @normalised_axis {
  %x = neb.input data "x" : !all
  %0 = neb.softmax %x : !all
  %1 = neb.slice %0 {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!all) -> tensor<2x8x1xf32>
  neb.output "y" %1 : tensor<2x8x1xf32>
}
