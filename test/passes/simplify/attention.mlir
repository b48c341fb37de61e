// RUN: neb-opt --neb-raise %s | FileCheck %s

!heads = tensor<2x2x3x4xf32>
!scores = tensor<2x2x3x3xf32>
!mask = tensor<2x2x3x3xi1>

// CHECK-LABEL: @scaled_with_dropout
// CHECK-NEXT: %[[KEYS:.*]] = neb.input
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[BIAS:.*]] = neb.input
// CHECK-NEXT: neb.attention %[[X]], %[[X]], %[[X]] bias %[[BIAS]] dropout %[[KEYS]]
// CHECK-SAME: {rate = 1.000000e-01 : f64, scale = 1.250000e-01 : f64, stream = 7 : i64}
// CHECK-NEXT: neb.output
neb.graph forward @scaled_with_dropout {
  %keys = neb.input batch "row_keys" : tensor<2xi32>
  %x = neb.input data "x" : !heads
  %bias = neb.input data "bias" : !scores
  %half = neb.constant dense<0.5> : !heads
  %four = neb.constant dense<4.0> : !scores
  %zero = neb.constant dense<0.0> : !scores
  %query = neb.binary mul %x, %half : !heads
  %product = neb.matmul %query, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %scaled = neb.binary div %product, %four : !scores
  %biased = neb.binary add %bias, %scaled : !scores
  %p = neb.softmax %biased : !scores
  %isNaN = neb.compare ne %p, %p : !scores
  %guarded = neb.select %isNaN, %zero, %p : !scores
  %dropped = neb.dropout %guarded, %keys {rate = 0.1, stream = 7} : (!scores, tensor<2xi32>) -> !scores
  %y = neb.matmul %dropped, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
}

// The causal mask becomes the attribute, and the padding mask a bias for each key.
// CHECK-LABEL: @causal_and_padded
// CHECK: %[[SMALL:.*]] = neb.select {{.*}} : tensor<2x1x1x3xf32>
// CHECK-NEXT: %[[BIAS:.*]] = neb.broadcast %[[SMALL]]
// CHECK-NEXT: neb.attention {{.*}} bias %[[BIAS]] {causal,
neb.graph forward @causal_and_padded {
  %x = neb.input data "x" : !heads
  %padding = neb.input mask "attention_mask" : tensor<2x1x1x3xi1>
  %row = neb.iota {axis = 2} : tensor<2x2x3x3xi64>
  %column = neb.iota {axis = 3} : tensor<2x2x3x3xi64>
  %earlier = neb.compare le %column, %row : tensor<2x2x3x3xi64>
  %real = neb.broadcast %padding : (tensor<2x1x1x3xi1>) -> !mask
  %visible = neb.binary and %earlier, %real : !mask
  %lowest = neb.constant dense<-3.0e38> : !scores
  %product = neb.matmul %x, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %masked = neb.select %visible, %product, %lowest : !scores
  %p = neb.softmax %masked : !scores
  %y = neb.matmul %p, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
}

// Heads that are merged with the rows, and a stored mask that leaves no bias.
// CHECK-LABEL: @three_axes
// CHECK: neb.attention %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}} {causal,
neb.graph forward @three_axes {
  %x = neb.input data "x" : tensor<4x2x5xf32>
  %stored = neb.constant dense<[[[0.0, -1.0e4], [0.0, 0.0]]]> : tensor<1x2x2xf32>
  %bias = neb.broadcast %stored : (tensor<1x2x2xf32>) -> tensor<4x2x2xf32>
  %product = neb.matmul %x, %x {transpose_rhs}
      : (tensor<4x2x5xf32>, tensor<4x2x5xf32>) -> tensor<4x2x2xf32>
  %biased = neb.binary add %product, %bias : tensor<4x2x2xf32>
  %p = neb.softmax %biased : tensor<4x2x2xf32>
  %y = neb.matmul %p, %x : (tensor<4x2x2xf32>, tensor<4x2x5xf32>) -> tensor<4x2x5xf32>
  neb.output "y" %y : tensor<4x2x5xf32>
}

// A prefix language model lets the data open later keys.
// CHECK-LABEL: @not_causal
// CHECK: neb.attention
// CHECK-NOT: causal
// CHECK: neb.output
neb.graph forward @not_causal {
  %x = neb.input data "x" : !heads
  %prefix = neb.input data "prefix" : !mask
  %row = neb.iota {axis = 2} : tensor<2x2x3x3xi64>
  %column = neb.iota {axis = 3} : tensor<2x2x3x3xi64>
  %earlier = neb.compare le %column, %row : tensor<2x2x3x3xi64>
  %visible = neb.binary or %earlier, %prefix : !mask
  %lowest = neb.constant dense<-3.0e38> : !scores
  %product = neb.matmul %x, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %masked = neb.select %visible, %product, %lowest : !scores
  %p = neb.softmax %masked : !scores
  %y = neb.matmul %p, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
}

// A mild fill is a score like any other, which no bias can give.
// CHECK-LABEL: @mild_fill
// CHECK-NOT: neb.attention
neb.graph forward @mild_fill {
  %x = neb.input data "x" : !heads
  %visible = neb.input data "visible" : !mask
  %fill = neb.constant dense<-5.0> : !scores
  %product = neb.matmul %x, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %masked = neb.select %visible, %product, %fill : !scores
  %p = neb.softmax %masked : !scores
  %y = neb.matmul %p, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
}

// CHECK-LABEL: @probabilities_are_needed
// CHECK-NOT: neb.attention
neb.graph forward @probabilities_are_needed {
  %x = neb.input data "x" : !heads
  %product = neb.matmul %x, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %p = neb.softmax %product : !scores
  %y = neb.matmul %p, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
  neb.output "p" %p : !scores
}
