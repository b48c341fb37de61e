// RUN: neb-opt %s --split-input-file --verify-diagnostics

// Each rule of the verifiers of the ops round the arithmetic.

neb.device @a data = owner
// expected-error @+1 {{joins a cloud to itself}}
neb.link @a, @a

// -----

neb.device @a data = owner
// expected-error @+1 {{names @b, which is not a device}}
neb.link @a, @b

// -----

neb.device @a data = owner
neb.device @b data = none
// expected-error @+2 {{did you mean "int8"?}}
// expected-error @+1 {{failed to parse}}
neb.link @a, @b {codecs = #neb.codecs<backward = "int9">}

// -----

neb.device @a data = owner
// expected-error @+1 {{names @b, which is not a device}}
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

// expected-error @+1 {{names @a, which is not a device}}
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

// expected-error @+1 {{cannot have "neb.place" = 1 : i64}}
%r = neb.iota {axis = 0, neb.place = 1} : tensor<1xi32>

// -----

// expected-error @+1 {{cannot have "neb.zero_tail"}}
%r = neb.iota {axis = 0, neb.zero_tail} : tensor<1xi32>

// -----

// expected-error @+1 {{has a rounded copy, but does not train}}
neb.variable frozen @w storage with_rounded_copy : tensor<f32>

// -----

// expected-error @+1 {{is rounded, but is neither frozen nor a weight's copy}}
neb.variable weight @w storage rounded : tensor<f32>

// -----

// expected-error @+1 {{is sliced, but is not for the update alone}}
neb.variable weight @w sharding sliced : tensor<f32>

// -----

// expected-error @+1 {{is a total, but not an accumulator}}
neb.variable state @w {total} : tensor<f32>

// -----

// expected-error @+1 {{has a name that does not start with its scope, "head"}}
neb.variable weight @w {scope = "head"} : tensor<f32>

// -----

// expected-error @+1 {{needs codecs from the start, and phases in order}}
neb.link @a, @b {phases = [#neb.codecs<from_step = 9>, #neb.codecs<from_step = 5>]}

// -----

// expected-error @+1 {{needs tokens and a share for each}}
neb.batching {micro_batches = 1, tokens = array<f64: 1.0>, shares = array<f64>}

// -----

// expected-error @+1 {{names @far, which is not a device}}
neb.data_set "" in @far

// -----

// expected-error @+1 {{expected fp32, tf32, bf16 or int8}}
neb.device @a data = owner {precision = #neb.precision<fp8>}

// -----

// expected-error @+1 {{has the unknown attribute "neb.phase"}}
%r = neb.iota {axis = 0, neb.phase = "soon"} : tensor<1xi32>

// -----

// expected-error @+1 {{expects parent op 'neb.graph'}}
%r = neb.input data "x" : tensor<f32>

// -----

neb.graph train @g {
// expected-error @+1 {{names @a, which is not a device}}
%r = neb.input data "x" in @a : tensor<f32>
}

// -----

neb.device @a data = owner
neb.graph train @g {
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{stays on one device}}
%r = neb.transfer %x from @a to @a : tensor<f32>
}

// -----

neb.device @a data = owner
neb.graph train @g {
%x = neb.constant dense<0.0> : tensor<f32>
// expected-error @+1 {{names @b, which is not a device}}
%r = neb.transfer %x from @a to @b : tensor<f32>
}

// -----

neb.graph train @g {
// expected-error @+1 {{names @a, which is not a device}}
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

// -----

// expected-error @+1 {{it has only its own attributes}}
neb.device @a data = owner {memroy = 5}

// -----

// expected-error @+1 {{is held int4, but is no frozen matrix}}
neb.variable weight @w storage int4 : tensor<4x32xf32>

// -----

// expected-error @+1 {{needs a file_type of f16 or bf16}}
neb.variable frozen @w storage as_filed : tensor<4x32xf32>
