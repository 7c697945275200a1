"""All that the runtime may import of the compiler. Importing it loads no LLVM and no front end."""
