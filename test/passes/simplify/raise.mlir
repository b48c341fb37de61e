// RUN: neb-opt --neb-raise %s | FileCheck %s

!x = tensor<2x4xf32>
!row = tensor<2x1xf32>

// CHECK-LABEL: @softmax
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[Y:.*]] = neb.softmax %[[X]]
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @softmax {
  %x = neb.input data "x" : !x
  %max = neb.reduce max %x {axes = array<i64: 1>} : (!x) -> !row
  %maxes = neb.broadcast %max : (!row) -> !x
  %shifted = neb.binary sub %x, %maxes : !x
  %exp = neb.unary exp %shifted : !x
  %sum = neb.reduce sum %exp {axes = array<i64: 1>} : (!x) -> !row
  %sums = neb.broadcast %sum : (!row) -> !x
  %y = neb.binary div %exp, %sums : !x
  neb.output "y" %y : !x
}

// CHECK-LABEL: @softmax_of_columns
// CHECK-NOT: neb.softmax
neb.graph forward @softmax_of_columns {
  %x = neb.input data "x" : !x
  %exp = neb.unary exp %x : !x
  %sum = neb.reduce sum %exp {axes = array<i64: 0>} : (!x) -> tensor<1x4xf32>
  %sums = neb.broadcast %sum : (tensor<1x4xf32>) -> !x
  %y = neb.binary div %exp, %sums : !x
  neb.output "y" %y : !x
}

// CHECK-LABEL: @layer_norm
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[SCALE:.*]] = neb.input
// CHECK-NEXT: %[[BIAS:.*]] = neb.input
// CHECK-NEXT: %[[Y:.*]] = neb.layer_norm %[[X]], %[[SCALE]], %[[BIAS]] {epsilon = 1.250000e-01
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @layer_norm {
  %x = neb.input data "x" : !x
  %scale = neb.input data "scale" : tensor<4xf32>
  %bias = neb.input data "bias" : tensor<4xf32>
  %width = neb.constant dense<4.0> : !row
  %epsilon = neb.constant dense<0.125> : !row
  %sum = neb.reduce sum %x {axes = array<i64: 1>} : (!x) -> !row
  %mean = neb.binary div %sum, %width : !row
  %means = neb.broadcast %mean : (!row) -> !x
  %centred = neb.binary sub %x, %means : !x
  %squares = neb.binary mul %centred, %centred : !x
  %total = neb.reduce sum %squares {axes = array<i64: 1>} : (!x) -> !row
  %variance = neb.binary div %total, %width : !row
  %radicand = neb.binary add %variance, %epsilon : !row
  %root = neb.unary sqrt %radicand : !row
  %roots = neb.broadcast %root : (!row) -> !x
  %normal = neb.binary div %centred, %roots : !x
  %scaleRow = neb.reshape %scale : (tensor<4xf32>) -> tensor<1x4xf32>
  %scales = neb.broadcast %scaleRow : (tensor<1x4xf32>) -> !x
  %scaled = neb.binary mul %scales, %normal : !x
  %biasRow = neb.reshape %bias : (tensor<4xf32>) -> tensor<1x4xf32>
  %biases = neb.broadcast %biasRow : (tensor<1x4xf32>) -> !x
  %y = neb.binary add %scaled, %biases : !x
  neb.output "y" %y : !x
}

// Dividing by the width makes an RMS norm; dividing by one less does not.
// CHECK-LABEL: @rms_norm
// CHECK: %[[Y:.*]] = neb.rms_norm
// CHECK-NOT: neb.rms_norm
// CHECK: neb.output "y" %[[Y]]
neb.graph forward @rms_norm {
  %x = neb.input data "x" : !x
  %epsilon = neb.constant dense<0.125> : !row
  %squares = neb.binary mul %x, %x : !x
  %total = neb.reduce sum %squares {axes = array<i64: 1>} : (!x) -> !row

  %quarter = neb.constant dense<0.25> : !row
  %mean = neb.binary mul %total, %quarter : !row
  %radicand = neb.binary add %epsilon, %mean : !row
  %inverse = neb.unary rsqrt %radicand : !row
  %inverses = neb.broadcast %inverse : (!row) -> !x
  %y = neb.binary mul %inverses, %x : !x

  %three = neb.constant dense<3.0> : !row
  %unbiased = neb.binary div %total, %three : !row
  %radicand2 = neb.binary add %epsilon, %unbiased : !row
  %inverse2 = neb.unary rsqrt %radicand2 : !row
  %inverses2 = neb.broadcast %inverse2 : (!row) -> !x
  %z = neb.binary mul %inverses2, %x : !x
  neb.output "y" %y : !x
  neb.output "z" %z : !x
}

// CHECK-LABEL: @gelu
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[Y:.*]] = neb.gelu %[[X]] :
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @gelu {
  %x = neb.input data "x" : !x
  %root2 = neb.constant dense<1.4142135> : !x
  %one = neb.constant dense<1.0> : !x
  %half = neb.constant dense<0.5> : !x
  %argument = neb.binary div %x, %root2 : !x
  %erf = neb.unary erf %argument : !x
  %gate = neb.binary add %erf, %one : !x
  %twice = neb.binary mul %x, %gate : !x
  %y = neb.binary mul %twice, %half : !x
  neb.output "y" %y : !x
}

// The cubic is factored as `0.798 x (1 + 0.0447 x x)`.
// CHECK-LABEL: @tanh_gelu
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[Y:.*]] = neb.gelu %[[X]] {approximate}
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @tanh_gelu {
  %x = neb.input data "x" : !x
  %slope = neb.constant dense<0.79788456> : !x
  %cubic = neb.constant dense<0.044715> : !x
  %one = neb.constant dense<1.0> : !x
  %half = neb.constant dense<0.5> : !x
  %a = neb.binary mul %x, %slope : !x
  %b = neb.binary mul %cubic, %x : !x
  %c = neb.binary mul %b, %x : !x
  %d = neb.binary add %one, %c : !x
  %argument = neb.binary mul %a, %d : !x
  %tanh = neb.unary tanh %argument : !x
  %gate = neb.binary add %one, %tanh : !x
  %halved = neb.binary mul %half, %x : !x
  %y = neb.binary mul %halved, %gate : !x
  neb.output "y" %y : !x
}

// CHECK-LABEL: @gelu_of_another_width
// CHECK-NOT: neb.gelu
neb.graph forward @gelu_of_another_width {
  %x = neb.input data "x" : !x
  %one = neb.constant dense<1.0> : !x
  %erf = neb.unary erf %x : !x
  %gate = neb.binary add %erf, %one : !x
  %y = neb.binary mul %x, %gate : !x
  neb.output "y" %y : !x
}

// CHECK-LABEL: @gated_silu
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[UP:.*]] = neb.input
// CHECK-NEXT: %[[SILU:.*]] = neb.silu %[[X]]
// CHECK-NEXT: neb.binary mul %[[SILU]], %[[UP]]
neb.graph forward @gated_silu {
  %x = neb.input data "x" : !x
  %up = neb.input data "up" : !x
  %gate = neb.unary sigmoid %x : !x
  %both = neb.binary mul %up, %gate : !x
  %y = neb.binary mul %both, %x : !x
  neb.output "y" %y : !x
}
