"""From lane IR to LLVM IR, object code and PTX."""
