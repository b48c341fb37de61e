// RUN: neb-opt %s --split-input-file --verify-diagnostics

// Each rule of the composite and codec ops' verifiers.

%a = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{shape [] has no axis 0}}
%r = neb.softmax %a : tensor<f32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0.0> : tensor<3xf32>
%c = neb.constant dense<0.0> : tensor<2xf32>
// expected-error @+1 {{bias has shape [2], but must have [3]}}
%r = neb.layer_norm %a, %b, %c {epsilon = 0.1} : (tensor<2x3xf32>, tensor<3xf32>, tensor<2xf32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0.0> : tensor<1x3xf32>
// expected-error @+1 {{scale has shape [1, 3], but must have [3]}}
%r = neb.rms_norm %a, %b {epsilon = 0.1} : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{the result has shape [2], but must have [2, 1]}}
%r = neb.argmax %a {axis = 1} : (tensor<2x3xf32>) -> tensor<2xi64>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0> : tensor<3xi32>
// expected-error @+1 {{labels has shape [3], but must have [2]}}
%r = neb.cross_entropy %a, %b : (tensor<2x3xf32>, tensor<3xi32>) -> tensor<3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0> : tensor<2xi32>
// expected-error @+1 {{needs a rate from 0 and below 1}}
%r = neb.dropout %a, %b {rate = 1.0, stream = 0} : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
%b = neb.constant dense<0> : tensor<3xi32>
// expected-error @+1 {{keys has shape [3], but must have [2]}}
%r = neb.dropout %a, %b {rate = 0.5, stream = 0} : (tensor<2x3xf32>, tensor<3xi32>) -> tensor<2x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
// expected-error @+1 {{needs query, key and value of rank 4}}
%r = neb.attention %a, %b, %c {scale = 1.0} : (tensor<3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf64>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
// expected-error @+1 {{mixes element types}}
%r = neb.attention %a, %b, %c {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf64>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x5xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
// expected-error @+1 {{key has shape [1, 2, 3, 5], but must have [1, 2, 3, 4]}}
%r = neb.attention %a, %b, %c {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x5xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x5x4xf32>
// expected-error @+1 {{value has shape [1, 2, 5, 4], but must have [1, 2, 3, 4]}}
%r = neb.attention %a, %b, %c {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x5x4xf32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%d = neb.constant dense<0.0> : tensor<1x1x3x3xf32>
// expected-error @+1 {{bias has shape [1, 1, 3, 3], but must have [1, 2, 3, 3]}}
%r = neb.attention %a, %b, %c bias %d {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x1x3x3xf32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%d = neb.constant dense<0> : tensor<2xi32>
// expected-error @+1 {{keys has shape [2], but must have [1]}}
%r = neb.attention %a, %b, %c dropout %d {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<2xi32>) -> tensor<1x2x3x4xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
// expected-error @+1 {{the output has shape [1, 2, 3, 3], but must have [1, 2, 3, 4]}}
%r = neb.attention %a, %b, %c {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%b = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%c = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
%d = neb.constant dense<0.0> : tensor<1x2x3x4xf32>
// expected-error @+1 {{result 3 lacks an operand of its type}}
%r:4 = neb.attention_grad %a of %b, %c, %d {scale = 1.0} : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x3xf32>)

// -----

%a = neb.constant dense<0.0> : tensor<3xf32>
// expected-error @+1 {{result #0 must be}}
%r = neb.narrow %a : (tensor<3xf32>) -> tensor<3xf32>

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{needs an input of rank 3}}
%r:3 = neb.svd %a : (tensor<2x3xf32>) -> (tensor<2x1xf32>, tensor<1xf32>, tensor<1x3xf32>)

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3xf32>
// expected-error @+1 {{cannot keep 3 singular values of [1, 2, 3]}}
%r:3 = neb.svd %a : (tensor<1x2x3xf32>) -> (tensor<1x2x3xf32>, tensor<1x3xf32>, tensor<1x3x3xf32>)

// -----

%a = neb.constant dense<0.0> : tensor<1x2x3xf32>
// expected-error @+1 {{right has shape [1, 3, 1], but must have [1, 1, 3]}}
%r:3 = neb.svd %a : (tensor<1x2x3xf32>) -> (tensor<1x2x1xf32>, tensor<1x1xf32>, tensor<1x3x1xf32>)

// -----

%a = neb.constant dense<0.0> : tensor<2x3xf32>
// expected-error @+1 {{needs a last axis of even size}}
%r = neb.rotary %a, %a, %a : tensor<2x3xf32>

// -----

!q = tensor<1x3x2x4xf32>
!k = tensor<1x2x2x4xf32>
%q = neb.constant dense<0.0> : !q
%k = neb.constant dense<0.0> : !k
// expected-error @+1 {{needs as many heads of queries for each head of keys}}
%r = neb.attention %q, %k, %k {scale = 1.0} : (!q, !k, !k) -> !q

// -----

!q = tensor<1x3x2x4xf32>
%q = neb.constant dense<0.0> : !q
// expected-error @+1 {{needs a cap that is not negative}}
%r = neb.attention %q, %q, %q {scale = 1.0, cap = -1.0} : (!q, !q, !q) -> !q

// -----

!q = tensor<1x3x2x4xf32>
%q = neb.constant dense<0.0> : !q
// expected-error @+1 {{log_sum_exp has shape [1, 3, 2, 4], but must have [2, 1, 3, 2]}}
%r:2 = neb.attention %q, %q, %q {scale = 1.0} : (!q, !q, !q) -> (!q, !q)

// -----

!q = tensor<1x3x2x4xf32>
%q = neb.constant dense<0.0> : !q
%l = neb.constant dense<0.0> : tensor<2x1x3x2xf32>
// expected-error @+1 {{mean_gradient has shape [1, 3, 2, 4], but must have [1, 3, 2, 1]}}
%r:3 = neb.attention_grad %q of %q, %q, %q given %l, %q {scale = 1.0} : (!q, !q, !q, !q, tensor<2x1x3x2xf32>, !q) -> (!q, !q, !q)

// -----

!q = tensor<1x3x2x4xf32>
%q = neb.constant dense<0.0> : !q
// expected-error @+1 {{needs log_sum_exp with one of mean_gradient and output, or none}}
%r:3 = neb.attention_grad %q of %q, %q, %q output %q {scale = 1.0} : (!q, !q, !q, !q, !q) -> (!q, !q, !q)

// -----

!q = tensor<1x3x2x4xf32>
!l = tensor<2x1x3x2xf32>
%q = neb.constant dense<0.0> : !q
%l = neb.constant dense<0.0> : !l
// expected-error @+1 {{needs an output of its gradient's type}}
%r:3 = neb.attention_grad %q of %q, %q, %q given %l output %l {scale = 1.0} : (!q, !q, !q, !q, !l, !l) -> (!q, !q, !q)
