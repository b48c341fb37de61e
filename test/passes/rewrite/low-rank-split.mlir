// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-low-rank-split | FileCheck %s

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
// CHECK: neb.variable weight @up2.svd_left {{.*}} : tensor<16x3xf32>
// CHECK: neb.variable weight @up2.svd_middle {cut_here{{.*}} : tensor<3x3xf32>
// CHECK: neb.variable weight @up2.svd_right {{.*}} : tensor<3x8xf32>
// CHECK-NOT: @up2 :
// CHECK: %[[H:.*]] = neb.binary add
// CHECK: %[[RIGHT:.*]] = neb.read @up2.svd_right
// CHECK: neb.matmul %[[H]], %[[RIGHT]] {transpose_rhs} {{.*}} -> tensor<2x4x3xf32>
// CHECK: neb.read @up2.svd_middle
// CHECK: neb.read @up2.svd_left
// CHECK: neb.gelu
// CHECK-NEXT: %[[BRANCH:.*]] = neb.matmul
// CHECK-NEXT: neb.output "y" %[[BRANCH]]
module {
  neb.low_rank_split {block = 2, rank = 3}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %u1 = neb.read @up1 : !up
    %d1 = neb.read @down1 : !down
    %a1 = neb.matmul %x, %u1 {transpose_rhs} : (!t, !up) -> !f
    %g1 = neb.gelu %a1 : !f
    %b1 = neb.matmul %g1, %d1 {transpose_rhs} : (!f, !down) -> !t
    %h = neb.binary add %b1, %x : !t
    %u2 = neb.read @up2 : !up
    %d2 = neb.read @down2 : !down
    %a2 = neb.matmul %h, %u2 {transpose_rhs} : (!t, !up) -> !f
    %g2 = neb.gelu %a2 : !f
    %b2 = neb.matmul %g2, %d2 {transpose_rhs} : (!f, !down) -> !t
    %y = neb.binary add %b2, %h : !t
    neb.output "y" %y : !t
  }
}

// -----

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
module {
  // expected-error @+1 {{block 1 is pre-norm: its residual is the stream}}
  neb.low_rank_split {block = 1, rank = 3}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %scale = neb.constant dense<1.0> : tensor<8xf32>
    %n1 = neb.rms_norm %x, %scale {epsilon = 1.0e-5} : (!t, tensor<8xf32>) -> !t
    %u1 = neb.read @up1 : !up
    %d1 = neb.read @down1 : !down
    %a1 = neb.matmul %n1, %u1 {transpose_rhs} : (!t, !up) -> !f
    %g1 = neb.gelu %a1 : !f
    %b1 = neb.matmul %g1, %d1 {transpose_rhs} : (!f, !down) -> !t
    %y = neb.binary add %b1, %x : !t
    neb.output "y" %y : !t
  }
}

// -----

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
module {
  // expected-error @+1 {{names block 2, but the model's blocks count from 1 to 1}}
  neb.low_rank_split {block = 2, rank = 3}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %u1 = neb.read @up1 : !up
    %d1 = neb.read @down1 : !down
    %a1 = neb.matmul %x, %u1 {transpose_rhs} : (!t, !up) -> !f
    %g1 = neb.gelu %a1 : !f
    %b1 = neb.matmul %g1, %d1 {transpose_rhs} : (!f, !down) -> !t
    %y = neb.binary add %b1, %x : !t
    neb.output "y" %y : !t
  }
}

// -----

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
module {
  // expected-error @+1 {{has rank 9, but up1 has at most 8}}
  neb.low_rank_split {block = 1, rank = 9}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %u1 = neb.read @up1 : !up
    %d1 = neb.read @down1 : !down
    %a1 = neb.matmul %x, %u1 {transpose_rhs} : (!t, !up) -> !f
    %g1 = neb.gelu %a1 : !f
    %b1 = neb.matmul %g1, %d1 {transpose_rhs} : (!f, !down) -> !t
    %y = neb.binary add %b1, %x : !t
    neb.output "y" %y : !t
  }
}

// -----

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
module {
  // expected-error @+1 {{whose weight up1 other parts of the model use too}}
  neb.low_rank_split {block = 1, rank = 3}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %u1 = neb.read @up1 : !up
    %d1 = neb.read @down1 : !down
    %a1 = neb.matmul %x, %u1 {transpose_rhs} : (!t, !up) -> !f
    %g1 = neb.gelu %a1 : !f
    %b1 = neb.matmul %g1, %d1 {transpose_rhs} : (!f, !down) -> !t
    %h = neb.binary add %b1, %x : !t
    %u2 = neb.read @up1 : !up
    %d2 = neb.read @down2 : !down
    %a2 = neb.matmul %h, %u2 {transpose_rhs} : (!t, !up) -> !f
    %g2 = neb.gelu %a2 : !f
    %b2 = neb.matmul %g2, %d2 {transpose_rhs} : (!f, !down) -> !t
    %y = neb.binary add %b2, %h : !t
    neb.output "y" %y : !t
  }
}

// -----

!t = tensor<2x4x8xf32>
!f = tensor<2x4x16xf32>
!up = tensor<16x8xf32>
!down = tensor<8x16xf32>
module {
  // expected-error @+1 {{and the model has none}}
  neb.low_rank_split {block = 1, rank = 3}
  neb.variable weight @up1 : !up
  neb.variable weight @down1 : !down
  neb.variable frozen @up2 : !up
  neb.variable weight @down2 : !down
  neb.graph forward @model {
    %x = neb.input data "x" : !t
    %y = neb.gelu %x : !t
    neb.output "y" %y : !t
  }
}
