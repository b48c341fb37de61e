// RUN: neb-opt %s --neb-choose-storage --neb-differentiate --neb-save-softmax --neb-add-update \
// RUN:   --neb-lower-precision --neb-outline-stages --cse | FileCheck %s

!x = tensor<1x4x32xf32>
!w = tensor<32x32xf32>
!a = tensor<8x32xf32>
!b = tensor<32x8xf32>
!l = tensor<1x4x8xf32>
!q = tensor<1x2x4x16xf32>
!k = tensor<1x1x4x16xf32>
!mask = tensor<1x1x1x4xf32>
!bias = tensor<1x2x4x4xf32>
module {
  neb.device @a data = owner {backend = "cuda", precision = #neb.precision<bf16>}
  neb.route through [@a]
  neb.optimizer sgd
  neb.variable weight @x in @a : !x
  neb.variable frozen @w in @a : !w
  neb.variable weight @a1 in @a : !a
  neb.variable weight @a2 in @a : !a
  neb.variable weight @b in @a : !b

  // Two adapters read their input once, and an adapter's term comes before the weight's.
  // CHECK: neb.stage forward
  // CHECK: neb.matmul {{.*}} -> tensor<1x4x16xf32>
  // CHECK: %[[LOW:.*]] = neb.matmul {{.*}} (tensor<1x4x8xbf16>, tensor<32x8xbf16>)
  // CHECK: %[[SUM:.*]] = neb.binary add %[[LOW]],
  // CHECK: neb.convert %[[SUM]] {{.*}} -> tensor<1x4x32xbf16>
  // CHECK: neb.constant dense<-1.000000e+04>
  // CHECK: neb.attention {{.*}} -> (tensor<1x2x4x16xbf16>, tensor<2x1x2x4xf32>)
  // CHECK: neb.stage weight_gradient
  // CHECK: neb.attention_grad {{.*}} output {{.*}} -> (tensor<1x2x4x16xbf16>, tensor<1x1x4x16xbf16>, tensor<1x1x4x16xbf16>)
  // Their terms of the input's gradient are one product.
  // CHECK: neb.matmul {{.*}} (tensor<1x4x16xbf16>, tensor<16x32xbf16>)
  neb.graph train @g {
    %mask = neb.input data "mask" in @a : !mask
    %start = neb.read @x : !x
    %x = neb.unary tanh %start : !x
    %w = neb.read @w : !w
    %b = neb.read @b : !b
    %two = neb.constant dense<2.0> : !l
    %base = neb.matmul %x, %w {transpose_rhs} : (!x, !w) -> !x
    %a1 = neb.read @a1 : !a
    %l1 = neb.matmul %x, %a1 {transpose_rhs} : (!x, !a) -> !l
    %s1 = neb.binary mul %l1, %two : !l
    %t1 = neb.matmul %s1, %b {transpose_rhs} : (!l, !b) -> !x
    %y1 = neb.binary add %base, %t1 : !x
    %a2 = neb.read @a2 : !a
    %l2 = neb.matmul %x, %a2 {transpose_rhs} : (!x, !a) -> !l
    %s2 = neb.binary mul %l2, %two : !l
    %y2 = neb.matmul %s2, %b {transpose_rhs} : (!l, !b) -> !x
    %q = neb.reshape %y1 : (!x) -> !q
    %both = neb.reshape %y2 : (!x) -> !q
    %k = neb.slice %both {starts = array<i64: 0, 0, 0, 0>, steps = array<i64: 1, 1, 1, 1>} : (!q) -> !k
    %bias = neb.broadcast %mask : (!mask) -> !bias
    %o = neb.attention %q, %k, %k bias %bias {scale = 0.25} : (!q, !k, !k, !bias) -> !q
    %sum = neb.reduce sum %o {axes = array<i64: 0, 1, 2, 3>} : (!q) -> tensor<1x1x1x1xf32>
    %loss = neb.reshape %sum : (tensor<1x1x1x1xf32>) -> tensor<f32>
    %targets = neb.constant dense<4.0> : tensor<f32>
    neb.output "loss_sum" %loss : tensor<f32>
    neb.output "targets" %targets : tensor<f32>
  }
}
