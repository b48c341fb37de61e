include "mlir/IR/Interfaces.td"

def Differentiable : OpInterface<"Differentiable"> {
  let cppNamespace = "::neb";
  let description = "An op with one result that has a gradient rule; see `Rules.h`.";
  let methods = [
    InterfaceMethod<"Builds the operands' gradients from the result's.", "void", "pullBack",
                    (ins "::neb::Pullback &":$pullback)>
  ];
}
