// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-attach-loss | FileCheck %s

// CHECK-LABEL: neb.graph train @classes.train
// CHECK:         neb.input batch "row_weights"
// CHECK:         %[[DROPPED:.*]] = neb.dropout
// CHECK:         neb.cross_entropy %[[DROPPED]]
// CHECK:         neb.output "loss_sum"
// CHECK-NEXT:    neb.output "targets"
// CHECK-NEXT:  }
// CHECK-LABEL: neb.graph eval @classes.eval
// CHECK-NOT:     neb.dropout
// CHECK:         neb.output "correct"
// CHECK:         neb.output "predictions" {{.*}} : tensor<2xi32>
neb.loss cross_entropy
neb.graph forward @classes attributes {rows = 2} {
  %x = neb.input data "x" : tensor<2x3xf32>
  %labels = neb.input data "labels" : tensor<2x1xi32>
  %keys = neb.input batch "row_keys" : tensor<2xi32>
  %y = neb.dropout %x, %keys {rate = 0.1, stream = 0} : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>
  neb.output "y" %y : tensor<2x3xf32>
}

// -----

// Every element is a target.
// CHECK-LABEL: neb.graph train @values.train
// CHECK:         %[[ERROR:.*]] = neb.binary sub
// CHECK:         neb.binary mul %[[ERROR]], %[[ERROR]]
// CHECK:         neb.constant dense<1.0{{.*}}> : tensor<2x3xf32>
neb.loss mse
neb.graph forward @values attributes {rows = 2} {
  %x = neb.input data "x" : tensor<2x3xf32>
  %labels = neb.input data "labels" : tensor<2x3xf32>
  neb.output "y" %x : tensor<2x3xf32>
}

// -----

// A mean that the graph takes comes apart into its sum and its count.
// CHECK-LABEL: neb.graph train @mean.train
// CHECK:         %[[SUM:.*]] = neb.input data "sum"
// CHECK:         %[[COUNT:.*]] = neb.input data "count"
// CHECK:         %[[HALF:.*]] = neb.binary mul %[[SUM]]
// CHECK:         neb.output "loss_sum" %[[HALF]]
// CHECK:         neb.output "targets" %[[COUNT]]
neb.loss output "loss"
neb.graph forward @mean attributes {rows = 2} {
  %sum = neb.input data "sum" : tensor<f32>
  %count = neb.input data "count" : tensor<f32>
  %mean = neb.binary div %sum, %count : tensor<f32>
  %half = neb.constant dense<0.5> : tensor<f32>
  %loss = neb.binary mul %half, %mean : tensor<f32>
  neb.output "loss" %loss : tensor<f32>
}

// -----

// A floor under the count would count a micro-batch without targets as one target.
// CHECK-LABEL: neb.graph train @floored.train
// CHECK:         %[[COUNT:.*]] = neb.convert
// CHECK-NOT:     neb.binary max
// CHECK:         neb.output "targets" %[[COUNT]]
neb.loss output "loss"
neb.graph forward @floored attributes {rows = 2} {
  %sum = neb.input data "sum" : tensor<f32>
  %whole = neb.input data "count" : tensor<i32>
  %count = neb.convert %whole : (tensor<i32>) -> tensor<f32>
  %one = neb.constant dense<1.0> : tensor<f32>
  %floored = neb.binary max %count, %one : tensor<f32>
  %mean = neb.binary div %sum, %floored : tensor<f32>
  neb.output "loss" %mean : tensor<f32>
}

// -----

// Any other number weighs by its rows.
// CHECK-LABEL: neb.graph train @plain.train
// CHECK:         %[[ROWS:.*]] = neb.constant dense<2.0{{.*}}> : tensor<f32>
// CHECK:         neb.output "targets" %[[ROWS]]
neb.loss output "loss"
neb.graph forward @plain attributes {rows = 2} {
  %x = neb.input data "x" : tensor<2x3xf32>
  %sum = neb.reduce sum %x {axes = array<i64: 0, 1>} : (tensor<2x3xf32>) -> tensor<1x1xf32>
  %six = neb.constant dense<6.0> : tensor<1x1xf32>
  %mean = neb.binary div %sum, %six : tensor<1x1xf32>
  neb.output "loss" %mean : tensor<1x1xf32>
}

// -----

// expected-error @+1 {{labels have shape [2, 2], but output "y" needs [2]}}
neb.loss cross_entropy
neb.graph forward @g attributes {rows = 2} {
  %x = neb.input data "x" : tensor<2x3xf32>
  %labels = neb.input data "labels" : tensor<2x2xi32>
  neb.output "y" %x : tensor<2x3xf32>
}

// -----

// expected-error @+1 {{output "y" has shape [6, 3] for 2 rows; its first axis must be the batch}}
neb.loss mse
neb.graph forward @g attributes {rows = 2} {
  %x = neb.input data "x" : tensor<6x3xf32>
  neb.output "y" %x : tensor<6x3xf32>
}

// -----

// expected-error @+1 {{the model has no output "loss"}}
neb.loss output "loss"
neb.graph forward @g {
}
