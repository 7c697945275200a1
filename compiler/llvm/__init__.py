"""Lane IR to machine code: `emit` writes LLVM IR, and `artefacts` compiles it."""
