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

// Gemma 2's form: each head of keys is copied for two of queries, and the scores are capped.
// CHECK-LABEL: @shared_capped_and_windowed
// CHECK-NOT: neb.broadcast
// CHECK: neb.attention %{{[0-9]+}}, %[[K:[0-9]+]], %[[K]]
// CHECK-SAME: {cap = 5.000000e+01 : f64, causal, scale = 1.000000e+00 : f64, window = 3 : i64}
// CHECK-SAME: (tensor<1x4x9x2xf32>, tensor<1x2x9x2xf32>, tensor<1x2x9x2xf32>)
!nine = tensor<1x4x9x9xf32>
!places = tensor<1x4x9x9xi64>
neb.graph forward @shared_capped_and_windowed {
  %q = neb.input data "q" : tensor<1x4x9x2xf32>
  %k = neb.input data "k" : tensor<1x2x1x9x2xf32>
  %twice = neb.broadcast %k : (tensor<1x2x1x9x2xf32>) -> tensor<1x2x2x9x2xf32>
  %keys = neb.reshape %twice : (tensor<1x2x2x9x2xf32>) -> tensor<1x4x9x2xf32>
  %row = neb.iota {axis = 2} : !places
  %column = neb.iota {axis = 3} : !places
  %three = neb.constant dense<3> : !places
  %start = neb.binary sub %row, %three : !places
  %earlier = neb.compare le %column, %row : !places
  %near = neb.compare gt %column, %start : !places
  %visible = neb.binary and %earlier, %near : tensor<1x4x9x9xi1>
  %lowest = neb.constant dense<-3.0e38> : !nine
  %cap = neb.constant dense<50.0> : !nine
  %product = neb.matmul %q, %keys {transpose_rhs} : (tensor<1x4x9x2xf32>, tensor<1x4x9x2xf32>) -> !nine
  %small = neb.binary div %product, %cap : !nine
  %tanh = neb.unary tanh %small : !nine
  %capped = neb.binary mul %tanh, %cap : !nine
  %masked = neb.select %visible, %capped, %lowest : !nine
  %p = neb.softmax %masked : !nine
  %y = neb.matmul %p, %keys : (!nine, tensor<1x4x9x2xf32>) -> tensor<1x4x9x2xf32>
  neb.output "y" %y : tensor<1x4x9x2xf32>
}

// A bias inside the cap is not the op's.
// CHECK-LABEL: @capped_after_its_bias
// CHECK-NOT: neb.attention
// CHECK: neb.softmax
neb.graph forward @capped_after_its_bias {
  %x = neb.input data "x" : !heads
  %bias = neb.input data "bias" : !scores
  %product = neb.matmul %x, %x {transpose_rhs} : (!heads, !heads) -> !scores
  %biased = neb.binary add %product, %bias : !scores
  %capped = neb.unary tanh %biased : !scores
  %p = neb.softmax %capped : !scores
  %y = neb.matmul %p, %x : (!scores, !heads) -> !heads
  neb.output "y" %y : !heads
}

// CHECK-LABEL: @rotary
// CHECK: %[[X:.*]] = neb.input data "x"
// CHECK: %[[TURNED:.*]] = neb.rotary %[[X]],
// CHECK-NEXT: neb.transpose %[[TURNED]]
!half = tensor<2x2x3x2xf32>
neb.graph forward @rotary {
  %x = neb.input data "x" : tensor<2x3x2x4xf32>
  %cos = neb.input data "cos" : !heads
  %sin = neb.input data "sin" : !heads
  %h = neb.transpose %x {permutation = array<i64: 0, 2, 1, 3>} : (tensor<2x3x2x4xf32>) -> !heads
  %first = neb.slice %h {starts = array<i64: 0, 0, 0, 0>, steps = array<i64: 1, 1, 1, 1>} : (!heads) -> !half
  %second = neb.slice %h {starts = array<i64: 0, 0, 0, 2>, steps = array<i64: 1, 1, 1, 1>} : (!heads) -> !half
  %negated = neb.unary neg %second : !half
  %turned = neb.concat %negated, %first {axis = 3} : (!half, !half) -> !heads
  %straight = neb.binary mul %h, %cos : !heads
  %across = neb.binary mul %turned, %sin : !heads
  %y = neb.binary add %straight, %across : !heads
  neb.output "y" %y : !heads
}
