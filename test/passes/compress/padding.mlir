// RUN: neb-opt %s --neb-compress | FileCheck %s

// Padding is zeroed, whatever the codec, only where the loss cannot tell.
!t = tensor<2x4x16xf32>
!h = tensor<2x1x4x16xf32>
!s = tensor<2x1x4x4xf32>
!m = tensor<2x4xf32>
neb.device @a data = owner
neb.device @b data = shared
neb.link @a, @b
neb.route through [@a, @b]
neb.loss cross_entropy

// Attention bars padding, and the head reads the first position.
// CHECK-LABEL: neb.graph train @classifier
// CHECK: neb.select
neb.graph train @classifier attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %mask, %one : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %1 = neb.reshape %0 : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %3 = neb.slice %2 {starts = array<i64: 0, 0, 0, 0>, steps = array<i64: 1, 1, 1, 1>}
      : (!h) -> tensor<2x1x1x16xf32>
  neb.output "y" %3 : tensor<2x1x1x16xf32>
}

// A padded position that has a label must cross.
// CHECK-LABEL: neb.graph train @tagger
// CHECK: %[[LABELS:.*]] = neb.input data "labels"
// CHECK: neb.compare ge %[[LABELS]]
// CHECK: neb.select
neb.graph train @tagger attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %mask, %one : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %1 = neb.reshape %0 : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %given = neb.input data "labels" in @a : tensor<2x4xi32>
  %labels = neb.reshape %given : (tensor<2x4xi32>) -> tensor<2x1x4xi32>
  %3 = neb.cross_entropy %2, %labels : (!h, tensor<2x1x4xi32>) -> tensor<2x1x4xf32>
}

// The head may read padding.
// CHECK-LABEL: neb.graph train @last_position
// CHECK-NOT: neb.select
neb.graph train @last_position attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %mask, %one : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %1 = neb.reshape %0 : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %3 = neb.slice %2 {starts = array<i64: 0, 0, 3, 0>, steps = array<i64: 1, 1, 1, 1>}
      : (!h) -> tensor<2x1x1x16xf32>
  neb.output "y" %3 : tensor<2x1x1x16xf32>
}

// The mask means something else.
// CHECK-LABEL: neb.graph train @inverted
// CHECK-NOT: neb.select
neb.graph train @inverted attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %one, %mask : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %1 = neb.reshape %0 : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %3 = neb.slice %2 {starts = array<i64: 0, 0, 0, 0>, steps = array<i64: 1, 1, 1, 1>}
      : (!h) -> tensor<2x1x1x16xf32>
  neb.output "y" %3 : tensor<2x1x1x16xf32>
}

// A mean takes padding in.
// CHECK-LABEL: neb.graph train @pooled
// CHECK-NOT: neb.select
neb.graph train @pooled attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %mask, %one : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %1 = neb.reshape %0 : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %3 = neb.reduce sum %2 {axes = array<i64: 2>} : (!h) -> tensor<2x1x1x16xf32>
}

// The mask is another sequence's, of the same length.
// CHECK-LABEL: neb.graph train @decoder
// CHECK-NOT: neb.select
neb.graph train @decoder attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %2 = neb.reshape %0 : (!t) -> !h
  %given = neb.input data "labels" in @a : tensor<2x4xi32>
  %labels = neb.reshape %given : (tensor<2x4xi32>) -> tensor<2x1x4xi32>
  %3 = neb.cross_entropy %2, %labels : (!h, tensor<2x1x4xi32>) -> tensor<2x1x4xf32>
}

// Zeros would become NaN, which a weight of zero does not stop.
// CHECK-LABEL: neb.graph train @normalised
// CHECK-NOT: neb.select
neb.graph train @normalised attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "attention_mask" in @a : !m
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %one = neb.constant dense<1.0> : !m
  %large = neb.constant dense<1.0e4> : !m
  %gap = neb.binary sub %mask, %one : !m
  %bar = neb.binary mul %gap, %large : !m
  %keys = neb.reshape %bar : (!m) -> tensor<2x1x1x4xf32>
  %bias = neb.broadcast %keys : (tensor<2x1x1x4xf32>) -> !s
  %unit = neb.binary div %0, %0 : !t
  %1 = neb.reshape %unit : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0} : (!h, !h, !h, !s) -> !h
  %3 = neb.slice %2 {starts = array<i64: 0, 0, 0, 0>, steps = array<i64: 1, 1, 1, 1>}
      : (!h) -> tensor<2x1x1x16xf32>
  neb.output "y" %3 : tensor<2x1x1x16xf32>
}
