"""The words that mean something in KL, for the lexer and for editors."""

RESERVED = frozenset({
    "and", "assert", "break", "const", "continue", "elementwise", "else", "false", "fn", "for",
    "from", "if", "import", "in", "kernel", "let", "mut", "not", "or", "parallel", "return",
    "sweep", "true", "var", "while",
})  # fmt: skip

CLAUSE_WORDS = frozenset({"at", "is", "requires", "simd", "step"})
"""Keywords where they follow a value, and names anywhere else."""

DECLARING_WORDS = {"struct": "NAME", "test": "STRING", "type": "NAME"}
"""Keywords where they start a statement and a token of this kind follows."""

TYPE_WORDS = frozenset({
    "any", "atomic", "bf16", "bool", "c128", "c64", "complex", "f16", "f32", "f64", "f8e4m3",
    "f8e5m2", "float", "i16", "i32", "i64", "i8", "int", "number", "u16", "u32", "u64", "u8",
    "wide",
})  # fmt: skip

CONSTANT_WORDS = frozenset({"None", "false", "inf", "nan", "pi", "true"})
