// RUN: neb-opt %s --split-input-file --verify-diagnostics --neb-verify-placement

// A sum that went through a variable is still made from the data, and so is what a relay passes on.
// expected-error @unknown {{job.toml:4: cloud "far" would receive updates made from the data}}
!t = tensor<f32>
module {
  neb.data_set "" in @home {trust = ["near"]} loc("job.toml":4:0)
  neb.device @home data = owner
  neb.device @near data = none
  neb.device @far data = none
  neb.link @home, @near
  neb.link @near, @far
  neb.variable accumulator @sum in @home : !t
  neb.graph update @update {
    %0 = neb.stage norm "read" in @home () : () -> !t {
      %s = neb.read @sum : !t
      neb.yield %s : !t
    }
    %1 = neb.transfer %0 from @home to @near : !t
    %2 = neb.stage norm "relay" in @near (%1) : (!t) -> !t {
    ^bb0(%a: !t):
      neb.yield %a : !t
    }
    %3 = neb.transfer %2 from @near to @far : !t
  }
  neb.graph train @train {
    %x = neb.input data "x" in @home : !t
    neb.stage forward "add" in @home (%x) : (!t) -> () {
    ^bb0(%a: !t):
      neb.accumulate %a to @sum : !t
    }
  }
}

// -----

// A weight that no data has touched may go anywhere.
!t = tensor<f32>
module {
  neb.data_set "" in @home
  neb.device @home data = owner
  neb.device @far data = none
  neb.link @home, @far
  neb.variable frozen @w in @home : !t
  neb.graph train @train {
    %0 = neb.stage forward "read" in @home () : () -> !t {
      %w = neb.read @w : !t
      neb.yield %w : !t
    }
    %1 = neb.transfer %0 from @home to @far : !t
  }
}

// -----

// A mirror receives what its cloud has made of the data.
// expected-error @unknown {{cloud "far" would receive checkpoints}}
!t = tensor<f32>
module {
  neb.data_set "" in @home
  neb.mirror @home to @far
  neb.device @home data = owner
  neb.device @far data = none
  neb.link @home, @far
  neb.variable accumulator @sum in @home : !t
  neb.graph train @train {
    %x = neb.input data "x" in @home : !t
    neb.stage forward "add" in @home (%x) : (!t) -> () {
    ^bb0(%a: !t):
      neb.accumulate %a to @sum : !t
    }
  }
}
