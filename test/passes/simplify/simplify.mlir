// RUN: neb-opt --neb-simplify --split-input-file %s | FileCheck %s

// CHECK-LABEL: @constants_and_identities
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: %[[C:.*]] = neb.constant dense<[0.000000e+00, 2.000000e+00, 4.000000e+00]>
// CHECK-NEXT: %[[Y:.*]] = neb.binary add %[[X]], %[[C]]
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @constants_and_identities {
  %x = neb.input data "x" : tensor<3xf32>
  %one = neb.constant dense<1.0> : tensor<3xf32>
  %same = neb.binary mul %one, %x : tensor<3xf32>
  %index = neb.iota {axis = 0} : tensor<3xf32>
  %twice = neb.binary add %index, %index : tensor<3xf32>
  %y = neb.binary add %same, %twice : tensor<3xf32>
  neb.output "y" %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: @large_constants_stay_arithmetic
// CHECK-NEXT: neb.iota
neb.graph forward @large_constants_stay_arithmetic {
  %index = neb.iota {axis = 0} : tensor<5000xi64>
  neb.output "y" %index : tensor<5000xi64>
}

// -----

// Zero minus x, one over x and zero times x, which may be NaN, are no identities.
// CHECK-LABEL: @not_neutral
// CHECK: neb.binary sub
// CHECK: neb.binary div
// CHECK: neb.binary mul
neb.graph forward @not_neutral {
  %x = neb.input data "x" : tensor<3xf32>
  %zero = neb.constant dense<0.0> : tensor<3xf32>
  %one = neb.constant dense<1.0> : tensor<3xf32>
  %a = neb.binary sub %zero, %x : tensor<3xf32>
  %b = neb.binary div %one, %a : tensor<3xf32>
  %y = neb.binary mul %zero, %b : tensor<3xf32>
  neb.output "y" %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: @mask_stays_small
// CHECK: %[[SMALL:.*]] = neb.select {{.*}} : tensor<2x1x8xf32>
// CHECK-NEXT: %[[FULL:.*]] = neb.broadcast %[[SMALL]] : (tensor<2x1x8xf32>) -> tensor<2x8x8xf32>
// CHECK-NEXT: neb.output "bias" %[[FULL]]
neb.graph forward @mask_stays_small {
  %mask = neb.input mask "attention_mask" : tensor<2x1x8xi1>
  %full = neb.broadcast %mask : (tensor<2x1x8xi1>) -> tensor<2x8x8xi1>
  %zero = neb.constant dense<0.0> : tensor<2x8x8xf32>
  %low = neb.constant dense<-1.0e9> : tensor<2x8x8xf32>
  %bias = neb.select %full, %zero, %low : tensor<2x8x8xf32>
  neb.output "bias" %bias : tensor<2x8x8xf32>
}

// -----

// CHECK-NOT: @unused
neb.variable weight @unused : tensor<4xf32>
neb.variable weight @w : tensor<6x4xf32>
neb.variable weight @b : tensor<1x6xf32>

// CHECK-LABEL: @flat_product
// CHECK-NOT: neb.transpose
// CHECK: %[[P:.*]] = neb.matmul {{.*}} {transpose_rhs} : (tensor<2x3x4xf32>, tensor<6x4xf32>)
// CHECK: %[[Y:.*]] = neb.binary add %[[P]], {{.*}} : tensor<2x3x6xf32>
// CHECK-NEXT: neb.output "y" %[[Y]]
neb.graph forward @flat_product {
  %x = neb.input data "x" : tensor<2x3x4xf32>
  %dead = neb.read @unused : tensor<4xf32>
  %w = neb.read @w : tensor<6x4xf32>
  %b = neb.read @b : tensor<1x6xf32>
  %flat = neb.reshape %x : (tensor<2x3x4xf32>) -> tensor<6x4xf32>
  %wt = neb.transpose %w {permutation = array<i64: 1, 0>} : (tensor<6x4xf32>) -> tensor<4x6xf32>
  %product = neb.matmul %flat, %wt : (tensor<6x4xf32>, tensor<4x6xf32>) -> tensor<6x6xf32>
  %bias = neb.broadcast %b : (tensor<1x6xf32>) -> tensor<6x6xf32>
  %sum = neb.binary add %product, %bias : tensor<6x6xf32>
  %y = neb.reshape %sum : (tensor<6x6xf32>) -> tensor<2x3x6xf32>
  neb.output "y" %y : tensor<2x3x6xf32>
}

// -----

neb.variable weight @table : tensor<9x4xf32>

// A slice would give the padding row a gradient.
// CHECK-LABEL: @consecutive_indices
// CHECK: neb.slice {{.*}} {starts = array<i64: 2, 0>, steps = array<i64: 1, 1>}
// CHECK: neb.gather {{.*}} padding_index = 3
neb.graph forward @consecutive_indices {
  %table = neb.read @table : tensor<9x4xf32>
  %positions = neb.constant dense<[2, 3, 4]> : tensor<3xi64>
  %plain = neb.gather %table, %positions {axis = 0}
      : (tensor<9x4xf32>, tensor<3xi64>) -> tensor<3x4xf32>
  %padded = neb.gather %table, %positions {axis = 0, padding_index = 3}
      : (tensor<9x4xf32>, tensor<3xi64>) -> tensor<3x4xf32>
  neb.output "plain" %plain : tensor<3x4xf32>
  neb.output "padded" %padded : tensor<3x4xf32>
}

// -----

neb.variable weight @table : tensor<9xf32>

// CHECK-LABEL: @logarithmic_buckets
// CHECK-NOT: neb.unary
// CHECK: neb.constant {{.*}} : tensor<5000xi8>
neb.graph forward @logarithmic_buckets {
  %table = neb.read @table : tensor<9xf32>
  %distance = neb.iota {axis = 0} : tensor<5000xf32>
  %log = neb.unary log1p %distance : tensor<5000xf32>
  %buckets = neb.convert %log : (tensor<5000xf32>) -> tensor<5000xi64>
  %y = neb.gather %table, %buckets {axis = 0} : (tensor<9xf32>, tensor<5000xi64>) -> tensor<5000xf32>
  neb.output "y" %y : tensor<5000xf32>
}

// -----

// CHECK-LABEL: @overwrite
// CHECK: %[[NEW:.*]] = neb.input data "new"
// CHECK: %[[SWAPPED:.*]] = neb.scatter
// CHECK: neb.output "whole" %[[NEW]]
// CHECK: neb.output "swapped" %[[SWAPPED]]
neb.graph forward @overwrite {
  %old = neb.input data "old" : tensor<2xf32>
  %new = neb.input data "new" : tensor<2xf32>
  %rising = neb.constant dense<[0, 1]> : tensor<2xi64>
  %falling = neb.constant dense<[1, 0]> : tensor<2xi64>
  %whole = neb.scatter replace %old, %rising, %new {axis = 0}
      : (tensor<2xf32>, tensor<2xi64>, tensor<2xf32>) -> tensor<2xf32>
  %swapped = neb.scatter replace %old, %falling, %new {axis = 0}
      : (tensor<2xf32>, tensor<2xi64>, tensor<2xf32>) -> tensor<2xf32>
  neb.output "whole" %whole : tensor<2xf32>
  neb.output "swapped" %swapped : tensor<2xf32>
}
