// RUN: neb-opt %s --neb-pipeline | neb-opt | FileCheck %s

// A language model whose head is tied to its embedding goes out, and comes home for the loss.

// CHECK: neb.route through [@home, @rented, @home] cuts ["second", ""]
// CHECK: neb.link @home, @rented {{.*}}#neb.codecs<forward = "int8", backward = "int{{.}}">
neb.device @home data = owner {threads = 1}
neb.device @rented data = none {threads = 1}
neb.route cuts ["second"]
neb.link @home, @rented {bandwidth = 1.0e7, codecs = #neb.codecs<forward = "int8">}
neb.loss cross_entropy {shift_labels}
neb.optimizer adamw
neb.schedule {micro_batches = 4}

// CHECK: neb.variable weight @embedding in @home
// CHECK: neb.variable weight @first in @home
// CHECK: neb.variable weight @second in @rented
neb.variable weight @embedding : tensor<100x64xf32>
neb.variable weight @first : tensor<64x64xf32>
neb.variable weight @second : tensor<64x64xf32>

// CHECK-LABEL: neb.graph train @model.train
// CHECK:   neb.input data "ids" in @home {limit = 100
// CHECK:   neb.stage forward "forward.0" in @home
// CHECK:     neb.quantize
// CHECK:   neb.transfer {{.*}} from @home to @rented {exact} : tensor<2x8x{{.*}}xi8>
// CHECK:   neb.stage forward "forward.1" in @rented
// CHECK:     neb.dequantize
// CHECK:   neb.stage forward "forward.2" in @home
// CHECK:     neb.cross_entropy
// CHECK:   neb.stage input_gradient "input_gradient.2" in @home
// CHECK:   neb.stage weight_gradient "weight_gradient.2" in @home
// CHECK:   neb.stage input_gradient "input_gradient.1" in @rented
// CHECK:   neb.stage weight_gradient "weight_gradient.1" in @rented
// CHECK:   neb.stage weight_gradient "weight_gradient.0" in @home
// CHECK-LABEL: neb.graph eval @model.eval
// CHECK:     neb.quantize
// CHECK:   neb.output "predictions"
// CHECK-LABEL: neb.graph update @update
neb.graph forward @model attributes {rows = 2, lengths = {sequence = 8}} {
  %ids = neb.input data "ids" : tensor<2x8xi64>
  %labels = neb.input data "labels" : tensor<2x8xi32>
  %embedding = neb.read @embedding : tensor<100x64xf32>
  %first = neb.read @first : tensor<64x64xf32>
  %second = neb.read @second : tensor<64x64xf32>
  %0 = neb.gather %embedding, %ids {axis = 0} : (tensor<100x64xf32>, tensor<2x8xi64>) -> tensor<2x8x64xf32>
  %1 = neb.matmul %0, %first : (tensor<2x8x64xf32>, tensor<64x64xf32>) -> tensor<2x8x64xf32>
  %2 = neb.gelu %1 : tensor<2x8x64xf32>
  %3 = neb.matmul %2, %second : (tensor<2x8x64xf32>, tensor<64x64xf32>) -> tensor<2x8x64xf32>
  %4 = neb.matmul %3, %embedding {transpose_rhs} : (tensor<2x8x64xf32>, tensor<100x64xf32>) -> tensor<2x8x100xf32>
  neb.output "logits" %4 : tensor<2x8x100xf32>
}
