// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-compress | FileCheck %s

!t = tensor<2x10x64xf32>
neb.device @a data = owner
neb.device @b data = none
// CHECK: neb.link @a, @b {{.*}}backward = "int8">
neb.link @a, @b {bandwidth = 1.0e7, codecs = #neb.codecs<forward = "fp16(svd(0.6))">}
neb.route through [@a, @b]

// CHECK-LABEL: neb.graph train @g
neb.graph train @g {
  %x = neb.input data "x" in @a : !t
  %mask = neb.input mask "mask" in @a : tensor<2x10xi64>
  %logits = neb.input data "logits" in @a : tensor<2x3xf32>
  %w = neb.constant dense<1.0> : tensor<64x64xf32>
  // CHECK: %[[UNPADDED:.*]] = neb.select
  // CHECK: neb.svd %[[UNPADDED]] {neb.codec, neb.place = #neb.place<0>
  // CHECK: neb.transfer {{.*}} : tensor<2x10x6xf16>
  // CHECK: neb.transfer {{.*}} : tensor<2x6x64xf16>
  // CHECK: neb.transfer {{.*}} : tensor<2x6xf32>
  // CHECK: neb.matmul {{.*}} {neb.codec, neb.place = #neb.place<1>
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  // CHECK: neb.transfer {{.*}} : tensor<2x10x64xf32>
  %1 = neb.transfer %x from @a to @b {exact, neb.place = #neb.place<1>} : !t
  // CHECK-NEXT: neb.transfer {{.*}} : tensor<2x3xf32>
  %2 = neb.transfer %logits from @a to @b {neb.place = #neb.place<1>} : tensor<2x3xf32>
  %y = neb.matmul %0, %w {neb.place = #neb.place<1>} : (!t, tensor<64x64xf32>) -> !t
  %3 = neb.matmul %y, %w {neb.place = #neb.place<1, input_gradient>} : (!t, tensor<64x64xf32>) -> !t
  // CHECK: neb.quantize {{.*}}neb.place = #neb.place<1, input_gradient>
  // CHECK: neb.dequantize {{.*}}neb.place = #neb.place<0, input_gradient>
  %4 = neb.transfer %3 from @b to @a {neb.place = #neb.place<0, input_gradient>} : !t
}

// CHECK-LABEL: neb.graph eval @e
// CHECK-NEXT: neb.input
// CHECK-NEXT: neb.transfer {{.*}} : tensor<2x10x64xf32>
neb.graph eval @e {
  %x = neb.input data "x" in @a : !t
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
}

// -----

// An encoder's output may be factored, though a causal decoder reads it.
// CHECK-LABEL: neb.graph train @encoder
// CHECK: neb.svd
!t = tensor<1x4x16xf32>
!h = tensor<1x1x4x16xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b {codecs = #neb.codecs<forward = "svd(0.5)">}
neb.route through [@a, @b]
neb.graph train @encoder {
  %x = neb.input data "x" in @a : !t
  %query = neb.constant dense<1.0> : !h
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %1 = neb.reshape %0 {neb.place = #neb.place<1>} : (!t) -> !h
  %2 = neb.attention %query, %query, %query {causal, scale = 1.0} : (!h, !h, !h) -> !h
  %3 = neb.attention %2, %1, %1 {scale = 1.0, neb.place = #neb.place<1>} : (!h, !h, !h) -> !h
}

// -----

// Causality shows in the bias alone.
!t = tensor<1x2x16xf32>
!h = tensor<1x1x2x16xf32>
neb.device @a data = owner
neb.device @b data = none
// expected-error @+1 {{forward codec svd(0.5) mixes positions, so in a causal model it would show later tokens}}
neb.link @a, @b {codecs = #neb.codecs<forward = "svd(0.5)">}
neb.route through [@a, @b]
neb.graph train @decoder {
  %x = neb.input data "x" in @a : !t
  %bias = neb.constant dense<[[[[0.0, -1.0e9], [0.0, 0.0]]]]> : tensor<1x1x2x2xf32>
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %1 = neb.reshape %0 {neb.place = #neb.place<1>} : (!t) -> !h
  %2 = neb.attention %1, %1, %1 bias %bias {scale = 1.0, neb.place = #neb.place<1>} : (!h, !h, !h, tensor<1x1x2x2xf32>) -> !h
}

// -----

// It shows in attention that was not raised, too.
!t = tensor<1x2x16xf32>
!s = tensor<1x2x2xf32>
neb.device @a data = owner
neb.device @b data = none
// expected-error @+1 {{mixes positions}}
neb.link @a, @b {codecs = #neb.codecs<forward = "svd(0.5)">}
neb.route through [@a, @b]
neb.graph train @loose {
  %x = neb.input data "x" in @a : !t
  %bias = neb.constant dense<[[[0.0, -1.0e9], [0.0, 0.0]]]> : !s
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %1 = neb.matmul %0, %0 {transpose_rhs, neb.place = #neb.place<1>} : (!t, !t) -> !s
  %2 = neb.binary add %1, %bias {neb.place = #neb.place<1>} : !s
  %3 = neb.softmax %2 {neb.place = #neb.place<1>} : !s
}
