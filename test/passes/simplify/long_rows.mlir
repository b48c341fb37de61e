// RUN: neb-opt --neb-simplify --neb-raise %s | FileCheck %s

// No matrix of this length could be computed, so all that is found here was proved.
!heads = tensor<1x1x131072x4xf32>
!scores = tensor<1x1x131072x131072xf32>
!mask = tensor<1x1x131072x131072xi1>
!index = tensor<1x1x131072x131072xi64>
!keys = tensor<1x1x1x131072xi1>

// CHECK-LABEL: @padded
// CHECK-NOT: 131072x131072
// CHECK: %[[SMALL:.*]] = neb.select {{.*}} : tensor<1x1x1x131072xf32>
// CHECK-NEXT: %[[BIAS:.*]] = neb.broadcast %[[SMALL]]
// CHECK-NEXT: neb.attention {{.*}} bias %[[BIAS]] {causal,
neb.graph forward @padded {
  %x = neb.input data "x" : !heads
  %padding = neb.input mask "attention_mask" : !keys
  %positions = neb.iota {axis = 0} : tensor<131072xi64>
  %down = neb.reshape %positions : (tensor<131072xi64>) -> tensor<1x1x131072x1xi64>
  %across = neb.reshape %positions : (tensor<131072xi64>) -> tensor<1x1x1x131072xi64>
  %row = neb.broadcast %down : (tensor<1x1x131072x1xi64>) -> !index
  %column = neb.broadcast %across : (tensor<1x1x1x131072xi64>) -> !index
  %earlier = neb.compare le %column, %row : !index
  %real = neb.broadcast %padding : (!keys) -> !mask
  %visible = neb.binary and %earlier, %real : !mask
  %zero = neb.constant dense<0.0> : !scores
  %lowest = neb.constant dense<-3.0e38> : !scores
  %bias = neb.select %visible, %zero, %lowest : !scores
  %y = neb.attention %x, %x, %x bias %bias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  neb.output "y" %y : !heads
}

// `tril(full(lowest), -1).T`, with float positions.
// CHECK-LABEL: @transposed_triangle
// CHECK-NEXT: %[[X:.*]] = neb.input
// CHECK-NEXT: neb.attention %[[X]], %[[X]], %[[X]] {causal,
neb.graph forward @transposed_triangle {
  %x = neb.input data "x" : !heads
  %row = neb.iota {axis = 2} : !scores
  %column = neb.iota {axis = 3} : !scores
  %diagonal = neb.binary sub %column, %row : !scores
  %limit = neb.constant dense<-1.0> : !scores
  %below = neb.compare le %diagonal, %limit : !scores
  %zero = neb.constant dense<0.0> : !scores
  %lowest = neb.constant dense<-3.0e38> : !scores
  %lower = neb.select %below, %lowest, %zero : !scores
  %bias = neb.transpose %lower {permutation = array<i64: 0, 1, 3, 2>} : (!scores) -> !scores
  %y = neb.attention %x, %x, %x bias %bias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  neb.output "y" %y : !heads
}

// A window as long as the row hides nothing. One that is a token shorter hides one score.
// CHECK-LABEL: @windows
// CHECK: neb.attention %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}} {causal,
// CHECK-NOT: window
// CHECK: neb.attention %result, %result, %result {causal, {{.*}} window = 131071 :
neb.graph forward @windows {
  %x = neb.input data "x" : !heads
  %row = neb.iota {axis = 2} : !index
  %column = neb.iota {axis = 3} : !index
  %earlier = neb.compare le %column, %row : !index
  %distance = neb.binary sub %row, %column : !index
  %zero = neb.constant dense<0.0> : !scores
  %lowest = neb.constant dense<-3.0e38> : !scores
  %causal = neb.select %earlier, %zero, %lowest : !scores
  %long = neb.constant dense<131072> : !index
  %inLong = neb.compare lt %distance, %long : !index
  %longBias = neb.select %inLong, %causal, %lowest : !scores
  %a = neb.attention %x, %x, %x bias %longBias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  %short = neb.constant dense<131071> : !index
  %inShort = neb.compare lt %distance, %short : !index
  %shortBias = neb.select %inShort, %causal, %lowest : !scores
  %y = neb.attention %a, %a, %a bias %shortBias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  neb.output "y" %y : !heads
}

// Each of these lets a query see a later key: the next one, the last one from the first query
// alone, and those whose positions wrap round in eight bits.
// CHECK-LABEL: @nearly_masked
// CHECK-NOT: causal
neb.graph forward @nearly_masked {
  %x = neb.input data "x" : !heads
  %row = neb.iota {axis = 2} : !index
  %column = neb.iota {axis = 3} : !index
  %ahead = neb.binary sub %column, %row : !index
  %zero = neb.constant dense<0.0> : !scores
  %lowest = neb.constant dense<-3.0e38> : !scores

  %one = neb.constant dense<1> : !index
  %next = neb.compare le %ahead, %one : !index
  %nextBias = neb.select %next, %zero, %lowest : !scores
  %a = neb.attention %x, %x, %x bias %nextBias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads

  %earlier = neb.compare le %column, %row : !index
  %farthest = neb.constant dense<131071> : !index
  %corner = neb.compare eq %ahead, %farthest : !index
  %either = neb.binary or %earlier, %corner : !mask
  %cornerBias = neb.select %either, %zero, %lowest : !scores
  %b = neb.attention %a, %a, %a bias %cornerBias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads

  %narrowRow = neb.convert %row : (!index) -> tensor<1x1x131072x131072xi8>
  %narrowColumn = neb.convert %column : (!index) -> tensor<1x1x131072x131072xi8>
  %wrapped = neb.compare le %narrowColumn, %narrowRow : tensor<1x1x131072x131072xi8>
  %wrappedBias = neb.select %wrapped, %zero, %lowest : !scores
  %y = neb.attention %b, %b, %b bias %wrappedBias {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  neb.output "y" %y : !heads
}

// A window cut from a larger triangle is a mask of later keys only if it starts on the diagonal.
// CHECK-LABEL: @slices
// CHECK: neb.attention %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}} {causal,
// CHECK: neb.attention {{.*}} bias %{{[0-9]+}} {scale
!small = tensor<1x1x100x4xf32>
!window = tensor<1x1x100x100xf32>
neb.graph forward @slices {
  %x = neb.input data "x" : !small
  %row = neb.iota {axis = 2} : !index
  %column = neb.iota {axis = 3} : !index
  %earlier = neb.compare le %column, %row : !index
  %zero = neb.constant dense<0.0> : !scores
  %lowest = neb.constant dense<-3.0e38> : !scores
  %all = neb.select %earlier, %zero, %lowest : !scores
  %on = neb.slice %all {starts = array<i64: 0, 0, 7, 7>, steps = array<i64: 1, 1, 1, 1>} : (!scores) -> !window
  %a = neb.attention %x, %x, %x bias %on {scale = 1.0} : (!small, !small, !small, !window) -> !small
  %off = neb.slice %all {starts = array<i64: 0, 0, 8, 7>, steps = array<i64: 1, 1, 1, 1>} : (!scores) -> !window
  %y = neb.attention %a, %a, %a bias %off {scale = 1.0} : (!small, !small, !small, !window) -> !small
  neb.output "y" %y : !small
}

// `mask[:, :] = other`, with stacked coordinates that are checked. Swapped, they transpose.
// CHECK-LABEL: @overwrite
// CHECK: %[[NEW:.*]] = neb.input data "new"
// CHECK-DAG: %[[NONE:.*]] = neb.constant dense<0> : tensor<1x1xi64>
// CHECK-DAG: %[[SWAPPED:.*]] = neb.scatter
// CHECK-DAG: %[[FLAT:.*]] = neb.reshape %[[NEW]]
// CHECK: neb.output "whole" %[[FLAT]]
// CHECK-NEXT: neb.output "swapped" %[[SWAPPED]]
// CHECK-NEXT: neb.output "bad" %[[NONE]]
!flat = tensor<17179869184xf32>
!matrix = tensor<131072x131072xf32>
!places = tensor<131072x131072xi64>
!part = tensor<131072x131072x1xi64>
!stack = tensor<131072x131072x2xi64>
neb.graph forward @overwrite {
  %old = neb.input data "old" : !flat
  %new = neb.input data "new" : !matrix
  %down = neb.iota {axis = 0} : !part
  %across = neb.iota {axis = 1} : !part
  %stack = neb.concat %down, %across {axis = 2} : (!part, !part) -> !stack
  %first = neb.slice %stack {starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (!stack) -> !part
  %second = neb.slice %stack {starts = array<i64: 0, 0, 1>, steps = array<i64: 1, 1, 1>} : (!stack) -> !part
  %row = neb.reshape %first : (!part) -> !places
  %column = neb.reshape %second : (!part) -> !places
  %length = neb.constant dense<131072> : !places
  %rowStart = neb.binary mul %row, %length : !places
  %inOrder = neb.binary add %rowStart, %column : !places
  %whole = neb.scatter replace %old, %inOrder, %new {axis = 0} : (!flat, !places, !matrix) -> !flat
  %columnStart = neb.binary mul %column, %length : !places
  %outOfOrder = neb.binary add %columnStart, %row : !places
  %swapped = neb.scatter replace %old, %outOfOrder, %new {axis = 0} : (!flat, !places, !matrix) -> !flat
  %isBad = neb.compare ge %row, %length : !places
  %none = neb.constant dense<0> : !places
  %badRows = neb.select %isBad, %row, %none : !places
  %bad = neb.reduce max %badRows {axes = array<i64: 0, 1>} : (!places) -> tensor<1x1xi64>
  neb.output "whole" %whole : !flat
  neb.output "swapped" %swapped : !flat
  neb.output "bad" %bad : tensor<1x1xi64>
}

// Buckets of relative positions are stored once for each distance, here from -2 to 2047.
// CHECK-LABEL: @buckets
// CHECK-NOT: neb.unary
// CHECK: %[[TABLE:.*]] = neb.constant dense<{{.*}}> : tensor<2050xi64>
// CHECK: %[[BUCKETS:.*]] = neb.gather %[[TABLE]]
// CHECK-NEXT: neb.gather %{{[0-9]+}}, %[[BUCKETS]]
!pairs = tensor<3x2048xi64>
neb.graph forward @buckets {
  %biases = neb.input data "biases" : tensor<64xf32>
  %down = neb.iota {axis = 0} : tensor<3x1xi64>
  %across = neb.iota {axis = 1} : tensor<1x2048xi64>
  %row = neb.broadcast %down : (tensor<3x1xi64>) -> !pairs
  %column = neb.broadcast %across : (tensor<1x2048xi64>) -> !pairs
  %ahead = neb.binary sub %column, %row : !pairs
  %distance = neb.unary abs %ahead : !pairs
  %real = neb.convert %distance : (!pairs) -> tensor<3x2048xf32>
  %log = neb.unary log1p %real : tensor<3x2048xf32>
  %buckets = neb.convert %log : (tensor<3x2048xf32>) -> !pairs
  %y = neb.gather %biases, %buckets {axis = 0} : (tensor<64xf32>, !pairs) -> tensor<3x2048xf32>
  neb.output "y" %y : tensor<3x2048xf32>
}
