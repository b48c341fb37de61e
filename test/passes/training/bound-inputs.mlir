// RUN: neb-opt %s --neb-bound-inputs | FileCheck %s

neb.variable weight @table : tensor<10x3xf32>
neb.graph train @g {
  // CHECK: "ids" {limit = 10 : i64}
  %ids = neb.input data "ids" : tensor<2x1xi64>
  // CHECK: "labels" {limit = 3 : i64}
  %labels = neb.input data "labels" : tensor<2xi32>
  // Arithmetic may bring any value into range.
  // CHECK: "hashed" : tensor
  %hashed = neb.input data "hashed" : tensor<2xi64>
  %table = neb.read @table : tensor<10x3xf32>
  %flat = neb.reshape %ids : (tensor<2x1xi64>) -> tensor<2xi64>
  %0 = neb.gather %table, %flat {axis = 0} : (tensor<10x3xf32>, tensor<2xi64>) -> tensor<2x3xf32>
  %marker = neb.constant dense<-100> : tensor<2xi32>
  %ignored = neb.compare eq %labels, %marker : tensor<2xi32>
  %kept = neb.select %ignored, %marker, %labels : tensor<2xi32>
  %1 = neb.cross_entropy %0, %kept : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<2xf32>
  %ten = neb.constant dense<10> : tensor<2xi64>
  %2 = neb.binary rem %hashed, %ten : tensor<2xi64>
  %3 = neb.gather %table, %2 {axis = 0} : (tensor<10x3xf32>, tensor<2xi64>) -> tensor<2x3xf32>
}
