// RUN: neb-opt %s --neb-check-indices --split-input-file --verify-diagnostics | FileCheck %s

// Positions counted from a mask are inside their table, so nothing is left of the check.
// CHECK-LABEL: @proven
// CHECK: neb.input mask "mask" : tensor
// CHECK: %[[POSITIONS:.*]] = neb.cumsum
// CHECK-NEXT: neb.output "y" %[[POSITIONS]]
// CHECK-NOT: neb.output
neb.graph forward @proven {
  %mask = neb.input mask "mask" {in_train = #neb.stored<origin = "t", shape = [9, 4], least = 0, most = 1>} : tensor<2x4xi64>
  %positions = neb.cumsum %mask {axis = 1} : tensor<2x4xi64>
  %0 = neb.reshape %positions {neb.bounds = #neb.bounds<least = -5, most = 4, subject = "the table">} : (tensor<2x4xi64>) -> tensor<2x4xi64>
  neb.output "y" %0 : tensor<2x4xi64>
}

// -----

// Only the evaluation's range leaves room for doubt.
// CHECK-LABEL: @sliced
// CHECK: neb.output "bad_index/the table at node \22lookup\22" %{{.*}} for eval : tensor<i64>
// CHECK-NOT: bad_index
neb.graph forward @sliced {
  %ids = neb.input data "ids" {
    in_train = #neb.stored<origin = "t", shape = [9, 2], least = 0, most = 4>,
    in_eval = #neb.stored<origin = "e", shape = [9, 2], least = 0, most = 7>} : tensor<2x2xi64>
  %column = neb.slice %ids {starts = array<i64: 0, 1>, steps = array<i64: 1, 1>} : (tensor<2x2xi64>) -> tensor<2x1xi64>
  %0 = neb.reshape %column {neb.bounds = #neb.bounds<least = -5, most = 4, subject = "the table">} : (tensor<2x1xi64>) -> tensor<2x1xi64> loc("lookup")
  neb.output "y" %0 : tensor<2x1xi64>
}

// -----

neb.graph forward @shifted {
  %ids = neb.input data "ids" {in_train = #neb.stored<origin = "t", shape = [9], least = 0, most = 4>} : tensor<2xi64>
  %two = neb.constant dense<2> : tensor<2xi64>
  %shifted = neb.binary add %ids, %two : tensor<2xi64>
  // expected-error @+1 {{index 6 is outside the table (t: tensor "ids" holds 4)}}
  %0 = neb.reshape %shifted {neb.bounds = #neb.bounds<least = -5, most = 4, subject = "the table">} : (tensor<2xi64>) -> tensor<2xi64>
  neb.output "y" %0 : tensor<2xi64>
}

// -----

neb.graph forward @too_long {
  %positions = neb.iota {axis = 1} : tensor<300x300xi64>
  // expected-error @+1 {{index 256 is outside the table; if it is a position}}
  %0 = neb.reshape %positions {neb.bounds = #neb.bounds<least = -256, most = 255, subject = "the table">} : (tensor<300x300xi64>) -> tensor<300x300xi64>
  neb.output "y" %0 : tensor<300x300xi64>
}
