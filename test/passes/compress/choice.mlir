// RUN: neb-opt %s --split-input-file --neb-compress | FileCheck %s

// Which tensors take the link's codec, which a milder one, and which none.
!t = tensor<2x10x64xf32>
!h = tensor<2x1x10x64xf32>
!w = tensor<64x64xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b {codecs = #neb.codecs<forward = "int4">}
neb.route through [@a, @b]

// CHECK-LABEL: neb.graph train @kinds
// CHECK: %[[KEYS:.*]] = neb.input batch "row_keys" in @a
// CHECK: %[[SENT_KEYS:.*]] = neb.transfer %[[KEYS]] from @a to @b
neb.graph train @kinds attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %first = neb.input data "first" in @a : tensor<2x64xf32>
  %narrow = neb.input data "narrow" in @a : tensor<2x10x8xf32>
  %w = neb.constant dense<1.0> : !w
  %up = neb.constant dense<1.0> : tensor<8x64xf32>

  // Nine tenths of the step of four bits, as packing leaves room for that.
  // CHECK: %[[STEP:.*]] = neb.constant {{.*}}dense<1.284{{.*}} : tensor<f32>
  // CHECK: neb.quantize %{{.*}}, %[[STEP]], %[[KEYS]] {{.*}} stream = [[STREAM:[0-9]+]] {{.*}} -> (tensor<2x10x2x32xi8>
  // CHECK: neb.dequantize %{{.*}}, %[[SENT_KEYS]] {{.*}} stream = [[STREAM]]
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>, row_stride = 640} : !t
  %1 = neb.reshape %0 {neb.place = #neb.place<1>} : (!t) -> !h
  %2 = neb.attention %1, %1, %1 {scale = 1.0, neb.place = #neb.place<1>} : (!h, !h, !h) -> !h

  // CHECK: %[[FINE:.*]] = neb.constant {{.*}}dense<0.0083{{.*}} : tensor<f32>
  // CHECK: neb.quantize %{{.*}}, %[[FINE]]{{.*}} -> (tensor<2x2x32xi8>
  %3 = neb.transfer %first from @a to @b {neb.place = #neb.place<1>} : tensor<2x64xf32>
  %4 = neb.matmul %3, %w {neb.place = #neb.place<1>} : (tensor<2x64xf32>, !w) -> tensor<2x64xf32>

  // CHECK: %[[FINE:.*]] = neb.constant {{.*}}dense<0.0083{{.*}} : tensor<f32>
  // CHECK: neb.quantize %{{.*}}, %[[FINE]]{{.*}} -> (tensor<2x10x1x8xi8>
  %5 = neb.transfer %narrow from @a to @b {neb.place = #neb.place<1>} : tensor<2x10x8xf32>
  %6 = neb.matmul %5, %up {neb.place = #neb.place<1>} : (tensor<2x10x8xf32>, tensor<8x64xf32>) -> !t

  // Logits, however wide.
  // CHECK-NOT: neb.quantize
  // CHECK: neb.transfer {{.*}} : tensor<2x10x64xf32>
  %7 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %8 = neb.softmax %7 {neb.place = #neb.place<1>} : !t
}

// -----

// Each step at which a codec changes has its own graphs, and all report the same error.
!t = tensor<2x64xf32>
!w = tensor<64x64xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b {codecs = #neb.codecs<forward = "none">, phases = [#neb.codecs<forward = "int6", backward = "none", from_step = 5>,
                                             #neb.codecs<forward = "fp16", backward = "none", from_step = 9>]}
neb.route through [@a, @b]

// CHECK-LABEL: neb.graph train @g attributes {rows = 2 : i64}
// CHECK-NOT: neb.accumulate
// CHECK-LABEL: neb.graph train @g.from_step_5 attributes {first_step = 5
// CHECK: dense<0.0339
// CHECK: neb.accumulate %{{.*}} to @[[ERROR:.*error]]
// CHECK-LABEL: neb.graph train @g.from_step_9 attributes {first_step = 9
// CHECK: neb.narrow
// CHECK: neb.accumulate %{{.*}} to @[[ERROR]]
neb.graph train @g attributes {rows = 2} {
  %x = neb.input data "x" in @a : !t
  %w = neb.constant dense<1.0> : !w
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %1 = neb.matmul %0, %w {neb.place = #neb.place<1>} : (!t, !w) -> !t
}

// CHECK-LABEL: neb.graph update
// CHECK: %[[RESULT:.*]] = neb.stage norm "norm.a"
// CHECK: neb.write %{{.*}} to @[[ERROR]]
// CHECK: neb.output "codec_error.forward.a.b" %[[RESULT]]
neb.graph update @update {
  neb.stage norm "norm.a" in @a () : () -> () {
    neb.yield
  }
}

// -----

// A head in chunks runs beside its gradient. What it takes is still no logits, and takes the codec.
!t = tensor<2x64xf32>
!w = tensor<64x64xf32>
neb.device @a data = owner
neb.device @b data = none
neb.link @a, @b {codecs = #neb.codecs<forward = "fp16">}
neb.route through [@a, @b]

// CHECK-LABEL: neb.graph train @chunked
// CHECK: neb.transfer {{.*}} : tensor<2x64xf16>
neb.graph train @chunked {
  %x = neb.input data "x" in @a : !t
  %w = neb.input data "w" in @b {neb.place = #neb.place<1>} : !w
  %0 = neb.transfer %x from @a to @b {neb.place = #neb.place<1>} : !t
  %1 = neb.matmul %0, %w {neb.place = #neb.place<1, input_gradient>} : (!t, !w) -> !t
}
