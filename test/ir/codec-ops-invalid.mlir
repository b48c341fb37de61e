// RUN: neb-opt %s --split-input-file --verify-diagnostics

%a = neb.constant dense<0.0> : tensor<2x6xf32>
// expected-error @+1 {{needs a last axis whose size is a power of two}}
%r = neb.rotate %a : tensor<2x6xf32>

// -----

%a = neb.constant dense<0.0> : tensor<8xf32>
// expected-error @+1 {{step has shape [8], but must have []}}
%r:2 = neb.quantize %a, %a : (tensor<8xf32>, tensor<8xf32>) -> (tensor<8xi8>, tensor<1xbf16>)

// -----

%a = neb.constant dense<0.0> : tensor<8xf32>
%s = neb.constant dense<0.125> : tensor<f32>
// expected-error @+1 {{codes has shape [2, 4], but must have [8]}}
%r:2 = neb.quantize %a, %s : (tensor<8xf32>, tensor<f32>) -> (tensor<2x4xi8>, tensor<1xbf16>)

// -----

%a = neb.constant dense<0.0> : tensor<2x8xf32>
%k = neb.constant dense<0> : tensor<3xi32>
%s = neb.constant dense<0.125> : tensor<f32>
// expected-error @+1 {{keys has shape [3], but must have [2]}}
%r:2 = neb.quantize %a, %s, %k
    : (tensor<2x8xf32>, tensor<f32>, tensor<3xi32>) -> (tensor<2x8xi8>, tensor<2x1xbf16>)

// -----

%a = neb.constant dense<0> : tensor<2x32xi8>
%b = neb.constant dense<0.0> : tensor<2xbf16>
// expected-error @+1 {{scales has shape [2], but must have [2, 1]}}
%r = neb.dequantize %a, %b : (tensor<2x32xi8>, tensor<2xbf16>) -> tensor<2x32xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x8xf32>
// expected-error @+1 {{cannot keep 9 values of [2, 8]}}
%r:2 = neb.top_k %a : (tensor<2x8xf32>) -> (tensor<2x9xf32>, tensor<2x8xi1>)

// -----

%a = neb.constant dense<0.0> : tensor<2x8xf32>
// expected-error @+1 {{values has shape [1, 3], but must have [2, 3]}}
%r:2 = neb.top_k %a : (tensor<2x8xf32>) -> (tensor<1x3xf32>, tensor<2x8xi1>)

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%k = neb.constant dense<true> : tensor<2x7xi1>
// expected-error @+1 {{kept has shape [2, 7], but must have [2, 8]}}
%r = neb.spread %a, %k : (tensor<2x3xf32>, tensor<2x7xi1>) -> tensor<2x8xf32>

// -----

%a = neb.constant dense<0> : tensor<2x18xi8>
// expected-error @+1 {{needs 4 or 8 bits}}
%r = neb.unpack %a {bits = 5 : i32} : (tensor<2x18xi8>) -> tensor<2x32xf32>

// -----

%a = neb.constant dense<0> : tensor<2x18xi8>
// expected-error @+1 {{must give whole blocks of 32 values}}
%r = neb.unpack %a {bits = 4 : i32} : (tensor<2x18xi8>) -> tensor<2x36xf32>

// -----

%a = neb.constant dense<0> : tensor<2x18xi8>
// expected-error @+1 {{the input has shape [2, 18], but must have [2, 34]}}
%r = neb.unpack %a {bits = 8 : i32} : (tensor<2x18xi8>) -> tensor<2x32xf32>
