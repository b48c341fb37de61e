// RUN: neb-opt %s --split-input-file --verify-diagnostics

// Each rule of the verifiers of the ops round the arithmetic.

neb.device @a data = owner
// expected-error @+1 {{joins a cloud to itself}}
neb.link @a, @a

// -----

neb.device @a data = owner
// expected-error @+1 {{names @b, which is not a cloud}}
neb.link @a, @b

// -----

neb.device @a data = owner
neb.device @b data = none
// expected-error @+1 {{did you mean "int8"?}}
neb.link @a, @b {codecs = #neb.codecs<backward = "int9">}

// -----

neb.device @a data = owner
// expected-error @+1 {{names @b, which is not a cloud}}
neb.route through [@a, @b]

// -----

// expected-error @+1 {{names an output if, and only if}}
neb.loss output

// -----

// expected-error @+1 {{names an output if, and only if}}
neb.loss mse "y"

// -----

// expected-error @+1 {{whose value is positive}}
neb.schedule {micro_batches = 0}

// -----

// expected-error @+1 {{cannot train 'i32'}}
neb.variable weight @w : tensor<i32>

// -----

// expected-error @+1 {{names @a, which is not a cloud}}
neb.variable weight @w in @a : tensor<f32>

// -----

neb.device @a data = owner
// expected-error @+1 {{names @a, which is not a variable}}
%r = neb.read @a : tensor<f32>

// -----

neb.variable weight @w : tensor<2xf32>
// expected-error @+1 {{has type 'tensor<f32>', but @w has 'tensor<2xf32>'}}
%r = neb.read @w : tensor<f32>

// -----

neb.variable frozen @w : tensor<f32>
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{cannot change @w, whose kind is frozen}}
neb.write %x to @w : tensor<f32>

// -----

neb.variable weight @w : tensor<f32>
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{cannot change @w, whose kind is weight}}
neb.accumulate %x to @w : tensor<f32>

// -----

// expected-error @+1 {{neb.segment must be an integer from zero}}
%r = neb.iota {axis = 0, neb.segment = -1} : tensor<1xi32>

// -----

// expected-error @+1 {{neb.phase must name a phase}}
%r = neb.iota {axis = 0, neb.phase = "soon"} : tensor<1xi32>

// -----

// expected-error @+1 {{expects parent op 'neb.graph'}}
%r = neb.input data "x" : tensor<f32>

// -----

neb.graph train @g {
// expected-error @+1 {{names @a, which is not a cloud}}
%r = neb.input data "x" in @a : tensor<f32>
}

// -----

neb.device @a data = owner
neb.graph train @g {
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{stays in one cloud}}
%r = neb.transfer %x from @a to @a : tensor<f32>
}

// -----

neb.device @a data = owner
neb.graph train @g {
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{names @b, which is not a cloud}}
%r = neb.transfer %x from @a to @b : tensor<f32>
}

// -----

neb.graph train @g {
// expected-error @+1 {{names @a, which is not a cloud}}
neb.stage forward "s" in @a () : () -> () {}
}

// -----

neb.device @a data = owner
neb.graph train @g {
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{has arguments of other types than its operands}}
neb.stage forward "s" in @a (%x) : (tensor<f32>) -> () {}
}

// -----

neb.device @a data = owner
neb.graph train @g {
// expected-error @+1 {{yields other types than its results}}
%r = neb.stage forward "s" in @a () : () -> tensor<f32> {}
}

// -----

neb.device @a data = owner
neb.variable weight @w : tensor<f32>
neb.graph train @g {
neb.stage update "s" in @a () : () -> () {
%x = neb.constant dense<0.0> : tensor<f32>
neb.write %x to @w : tensor<f32>
// expected-error @+1 {{reads @w after its stage has stored to it}}
%r = neb.read @w : tensor<f32>
}
}
