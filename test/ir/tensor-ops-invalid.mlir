// RUN: neb-opt %s --split-input-file --verify-diagnostics

// Each rule of the primitive ops' verifiers.

// expected-error @+1 {{must be statically shaped}}
%r = neb.iota {axis = 0} : tensor<?xi32>

// -----

// expected-error @+1 {{shape [3] has no axis 1}}
%r = neb.iota {axis = 1} : tensor<3xi32>

// -----

%a = neb.constant dense<0> : tensor<3xi32>
// expected-error @+1 {{exp does not take 'i32'}}
%r = neb.unary exp %a : tensor<3xi32>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{not does not take 'f32'}}
%r = neb.unary not %a : tensor<3xf32>

// -----

%a = neb.constant dense<false> : tensor<3xi1>
// expected-error @+1 {{neg does not take 'i1'}}
%r = neb.unary neg %a : tensor<3xi1>

// -----

%a = neb.constant dense<0.0> : tensor<3xf16>
// expected-error @+1 {{operand #0 must be}}
%r = neb.unary exp %a : tensor<3xf16>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{xor does not take 'f32'}}
%r = neb.binary xor %a, %a : tensor<3xf32>

// -----

%a = neb.constant dense<false> : tensor<3xi1>
// expected-error @+1 {{shl does not take 'i1'}}
%r = neb.binary shl %a, %a : tensor<3xi1>

// -----

%a = neb.constant dense<0> : tensor<3xi32>
// expected-error @+1 {{pow does not take 'i32'}}
%r = neb.binary pow %a, %a : tensor<3xi32>

// -----

%a = neb.constant dense<false> : tensor<3xi1>
// expected-error @+1 {{add does not take 'i1'}}
%r = neb.binary add %a, %a : tensor<3xi1>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{requires the same shape}}
%r = neb.convert %a : (tensor<3xf32>) -> tensor<4xi32>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{turns 3 elements into 4}}
%r = neb.reshape %a : (tensor<3xf32>) -> tensor<2x2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{requires the same element type}}
%r = neb.reshape %a : (tensor<3xf32>) -> tensor<3xi32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{[1, 1] does not permute 2 axes}}
%r = neb.transpose %a {permutation = array<i64: 1, 1>} : (tensor<2x3xf32>) -> tensor<3x2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{the result has shape [2, 3], but must have [3, 2]}}
%r = neb.transpose %a {permutation = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{cannot repeat [3] into [2, 3]}}
%r = neb.broadcast %a : (tensor<3xf32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2xf32>
// expected-error @+1 {{cannot repeat [2] into [4]}}
%r = neb.broadcast %a : (tensor<2xf32>) -> tensor<4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4xf32>
// expected-error @+1 {{needs the same rank}}
%r = neb.slice %a {starts = array<i64: 0, 0>, steps = array<i64: 1>} : (tensor<4xf32>) -> tensor<2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4xf32>
// expected-error @+1 {{needs starts from zero and positive steps}}
%r = neb.slice %a {starts = array<i64: 3>, steps = array<i64: -1>} : (tensor<4xf32>) -> tensor<2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4xf32>
// expected-error @+1 {{reaches past size 4 on axis 0}}
%r = neb.slice %a {starts = array<i64: 2>, steps = array<i64: 2>} : (tensor<4xf32>) -> tensor<2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2xf32>
// expected-error @+1 {{reaches past size 4 on axis 0}}
%r = neb.pad %a {starts = array<i64: 3>, steps = array<i64: 1>} : (tensor<2xf32>) -> tensor<4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2xf32>
// expected-error @+1 {{has no axis 1}}
%r = neb.concat %a {axis = 1} : (tensor<2xf32>) -> tensor<2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0.0> : tensor<2x4xf32>
// expected-error @+1 {{an input has shape [2, 4], but must have [2, 3]}}
%r = neb.concat %a, %b {axis = 0} : (tensor<2x3xf32>, tensor<2x4xf32>) -> tensor<4x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2xf32>
%b = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{the result has shape [4], but must have [5]}}
%r = neb.concat %a, %b {axis = 0} : (tensor<2xf32>, tensor<3xf32>) -> tensor<4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4x3xf32>
%b = neb.constant dense<0> : tensor<2xi32>
// expected-error @+1 {{has no axis 2}}
%r = neb.gather %a, %b {axis = 2} : (tensor<4x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<0x3xf32>
%b = neb.constant dense<0> : tensor<2xi32>
// expected-error @+1 {{indexes an empty axis}}
%r = neb.gather %a, %b {axis = 0} : (tensor<0x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4x3xf32>
%b = neb.constant dense<0> : tensor<2xi32>
// expected-error @+1 {{the result has shape [2, 3], but must have [4, 2]}}
%r = neb.gather %a, %b {axis = 1} : (tensor<4x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<4xf32>
%b = neb.constant dense<0> : tensor<2xi32>
%c = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{updates has shape [3], but must have [2]}}
%r = neb.scatter add %a, %b, %c {axis = 0} : (tensor<4xf32>, tensor<2xi32>, tensor<3xf32>) -> tensor<4xf32>

// -----

%a = neb.constant dense<false> : tensor<4xi1>
%b = neb.constant dense<0> : tensor<2xi32>
%c = neb.constant dense<false> : tensor<2xi1>
// expected-error @+1 {{add does not take 'i1'}}
%r = neb.scatter add %a, %b, %c {axis = 0} : (tensor<4xi1>, tensor<2xi32>, tensor<2xi1>) -> tensor<4xi1>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{has no axis -1}}
%r = neb.reduce sum %a {axes = array<i64: -1>} : (tensor<2x3xf32>) -> tensor<2x1xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{axes [1, 0] do not ascend}}
%r = neb.reduce sum %a {axes = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<1x1xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{the result has shape [2], but must have [2, 1]}}
%r = neb.reduce sum %a {axes = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2xf32>

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{has no axis 1}}
%r = neb.cumsum %a {axis = 1} : tensor<3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{cannot multiply [2, 3] by [2, 3]}}
%r = neb.matmul %a, %b : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3x3xf32>
%b = neb.constant dense<0.0> : tensor<1x3x3xf32>
// expected-error @+1 {{cannot multiply [2, 3, 3] by [1, 3, 3]}}
%r = neb.matmul %a, %b : (tensor<2x3x3xf32>, tensor<1x3x3xf32>) -> tensor<2x3x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{the result has shape [2, 2], but must have [3, 3]}}
%r = neb.matmul %a, %b {transpose_lhs} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x2xf32>
