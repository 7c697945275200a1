"""Mistakes that people bring from Python, NumPy, Triton, C and Rust, each with its cure.

A pattern is searched for in the statement's tokens, each followed by one space, with `HERE` before
the token that the parser refused and `;` for the statement's end. The text starts with `top: ` if a
declaration was due. The group `at` is what to underline, if not that token; any named group may be
quoted in the message and the hint. The first habit that matches wins.
"""

from __future__ import annotations

from typing import NamedTuple

HERE = "§"


class Habit(NamedTuple):
    pattern: str
    message: str
    hint: str


_KERNEL = "kernel {name}(x: f32[N]) -> (y: f32[N]) {{ ... }}"
_SIGNATURE = r"^(?:kernel|fn) \w+ "
_LOOP = r"^(?P<loop>for|elementwise|parallel|sweep) "
_C_TYPE = r"(?:auto|bool|double|float|half|int|long|unsigned|void|\w+_t|[fiu]\d+)"

HABITS = (
    # Tokens
    Habit(r"§&& ", "KL has no `&&`", "write `and`; between tensors, write `&`"),
    Habit(r"§\|\| ", "KL has no `||`", "write `or`; between tensors, write `|`"),
    Habit(r"§! ", "KL has no `!`", "write `not`; before a tensor, write `~`"),
    Habit(r"§\? ", "KL has no `? :`", "write `a if condition else b`"),
    Habit(
        r"^(?P<target>.+?) (?P<at>(?P<sign>[-+]) (?P=sign) )§; ",
        "KL has no `{sign}{sign}`",
        "write `{target} {sign}= 1`",
    ),
    Habit(
        r"(?P<at>§\. (?P<digits>\d+) )",
        "a decimal point needs a digit on each side",
        "write `0.{digits}`",
    ),
    Habit(r"§['\u2018\u201c]", "text goes in plain double quotes", 'write it as in `"text"`'),
    Habit(r'(?P<at>\bf §)"', "KL has no f-strings", 'pass the pieces: `print("x =", x)`'),
    Habit(r'§"(?:[^"\\]|\\.)*$', "this text is never closed", 'add `"` before the line ends'),
    Habit(r"§\.\.= ", "a range always leaves out its end", "write `a..b + 1`"),
    Habit(
        r"§\.\.\. ",
        "KL has no `...`",
        "leave out trailing subscripts; for any number of leading axes, write `f32[*B, N]`",
    ),
    Habit(r"(?P<at>== §= |!= §= |< §> )", "KL has no such comparison", "write `==` or `!=`"),
    Habit(
        r"(?P<at>// )(?:\w+ )?§\w",
        "a comment starts with `#`",
        "write `#` in place of `//`, which divides and rounds down",
    ),
    # Declarations
    Habit(
        r"^(?:top: )?(?P<at>§?(?P<word>def|func|function) )§?(?P<name>\w+) ",
        "a function is declared with `kernel` or `fn`, not `{word}`",
        f"write `{_KERNEL}`, or `fn` for one that only KL code calls",
    ),
    Habit(
        rf"^top: §(?:__\w+|static|extern|{_C_TYPE}) .*?(?P<name>\w+) \(",
        "a function is declared with `kernel` or `fn`",
        f"write `{_KERNEL}`, or `fn` for one that only KL code calls",
    ),
    Habit(r"^top: §(?:pub|export) ", "every declaration is public", "remove this word"),
    Habit(
        r"^top: §(?:let |var )?(?P<name>\w+) (?:: [^=]*)?= ",
        "only a constant can be defined outside a function",
        "write `const {name} = ...`",
    ),
    Habit(r"^top: §test ", "a test's name is text in double quotes", 'write `test "name" {{`'),
    Habit(
        r"^top: §(?:let|var|for|if|while|elementwise|parallel|sweep|assert|\w+ [(\[])",
        "a statement must be inside a kernel, a function or a test",
        'to try it out, put it in `test "name" {{ ... }}` and run `klc test`',
    ),
    Habit(
        r"^§const (?P<name>\w+) ",
        "`const` belongs at the top level of a file",
        "write `let {name} = ...`: a `let` of a constant is a constant",
    ),
    Habit(
        r"^§(?P<word>kernel|import|from|test|struct|type) ",
        "`{word}` belongs at the top level of a file",
        "move it out of this body",
    ),
    Habit(
        r"^(?:import|from) .*§as ",
        "an import cannot be renamed",
        "write `import nn` or `from nn import gelu`; these are KL modules, not Python's",
    ),
    Habit(
        r"^(?:import|from) \w+ §\. ",
        "a module's name is one word",
        "`import nn` finds nn.kl beside this file, on a `-I` path or in the standard library",
    ),
    Habit(r"^from \w+ import §\* ", "KL has no `import *`", "list the names that you need"),
    Habit(r"^from \w+ import §\( ", "imported names take no parentheses", "list them on one line"),
    Habit(
        r"^(?P<at>@ \w+ §\. \w+ )",
        "KL has no such attribute",
        "remove it: `kernel` is all that a kernel needs",
    ),
    Habit(r"^@ \w+ (?:\(.*\) )?§\w", "an attribute ends its line", "start a new line here"),
    Habit(_SIGNATURE + r"§< ", "generics go in square brackets", "write `[T: float]`"),
    Habit(
        _SIGNATURE + r"\[ (?:[^\]]*, )?(?P<at>\w+ )§[,\]] ",
        "the generic `{at}` does not say what it stands for",
        "write `{at}: float` for a type or `const {at}` for a value; a dimension needs neither",
    ),
    Habit(
        _SIGNATURE + r"\[ [^\]]*const (?P<name>\w+) §: ",
        "a `const` generic takes no type",
        "write `const {name}` or `const {name} = 3`",
    ),
    Habit(
        r"^kernel .*-> (?:§\w|\( \w+ §[\[),])",
        "a kernel's results have names, and go in parentheses",
        "write `-> (y: f32[N])`, and assign to `y` in the body",
    ),
    Habit(
        r"^fn .*-> \( \w+ §: ",
        "a function's result has no name",
        "write just its type, as in `-> f32`, and `return` the value; or make this a `kernel`",
    ),
    Habit(r"^fn .*§requires ", "only a kernel has `requires`", "use `assert` in the body"),
    Habit(
        _SIGNATURE + r".*[(,] (?P<at>(?:const )?\w+ §(?:\* )?(?:const )?\w+ |§const )",
        "a parameter's name comes before its type",
        "write it as in `x: f32[N]` or `scale: f32`; there are no pointers",
    ),
    Habit(
        _SIGNATURE + r".*[(,] (?:mut )?(?P<at>\w+ )§[,)=] ",
        "the parameter `{at}` has no type",
        "write `{at}: f32[N]` for a tensor, or `{at}: f32` for a scalar",
    ),
    Habit(r"(?P<name>\w+) : §(?:& )?mut ", "`mut` goes before the name", "write `mut {name}: ...`"),
    Habit(
        _SIGNATURE + r".*\w : (?:§[*&\[]|\w+ §[*.<]) ",
        "this is not a type",
        "a tensor's type is its element and its shape, as in `f32[M, N]`; there are no pointers",
    ),
    Habit(
        _SIGNATURE + r".*\w : \w+ \[ (?:[^\]]*, )?§: ",
        "each axis of a type needs an extent",
        "name it, as in `f32[M, N]`; a new capitalised name takes the caller's length",
    ),
    # Loops
    Habit(
        r"^for (?P<at>\( .*§.*; .*; .*\) )",
        "KL has no C-style `for`",
        "write `for i in N {{` or `for i in a..b step s {{`; to run in parallel, use `elementwise`",
    ),
    Habit(
        _LOOP + r"(?P<at>\w+ §(?:, \w+ )+)in ",
        "several indices go in parentheses",
        "write `{loop} ({at}) in (...)`",
    ),
    Habit(
        _LOOP + r"\( (?P<name>\w+) §in ",
        "a loop's header takes no parentheses",
        "write `{loop} {name} in N {{`",
    ),
    Habit(
        r"^(?P<at>parallel §for )",
        "KL has no `parallel for`",
        "write `elementwise i in N {{`, or `parallel i in N {{` to work on whole rows",
    ),
    Habit(_LOOP + r".* in [^:]*§: [^;]*\{ $", "a range is written with `..`", "write `a..b`"),
    Habit(_LOOP + r".*§step ", "`step` needs a range with a start", "write `0..N step 2`"),
    Habit(_LOOP + r".* in .*§, ", "several extents go in parentheses", "write `in (M, N)`"),
    Habit(r"^for .*§simd ", "a `for` loop runs in order, and takes no `simd`", "use `elementwise`"),
    Habit(r"\[ [^\]]*§\.\. ", "a slice is written with `:`", "write `x[a:b]`"),
    Habit(r"§\.\. ", "a range can only follow `in`", "for a tensor of integers, use `arange(N)`"),
    Habit(
        r"\[ .* for .* in .*§for ",
        "a comprehension has one `for`",
        "write `[... for (i, j) in (M, N)]`",
    ),
    Habit(
        r"\( (?:[^\[]|\[[^\[\]]*\])*§for ",
        "a comprehension goes in square brackets",
        "write `[... for i in N]`",
    ),
    # Statements
    Habit(
        r"^(?:if|while) .*§= ",
        "`=` assigns, and a condition must compare",
        "to compare, write `==`",
    ),
    Habit(
        r"^(?:if|while|for|elementwise|parallel|sweep|kernel|fn) .*§: ",
        "a body goes in braces, not after `:`",
        "write `{{` in place of `:`, and `}}` after the body",
    ),
    Habit(
        r"^(?:if|while) \( .*\) §\w+ [^{]*$",
        "expected `{{` to start the body",
        "a body always has braces, even if it is one statement",
    ),
    Habit(r"^(?P<at>let §mut )(?P<name>\w+) ", "KL has no `let mut`", "write `var {name} = ...`"),
    Habit(
        r"^(?P<word>let |var |)(?P<at>[^=]+? §, [^=]+)= ",
        "several targets go in parentheses",
        "write `({at}) = (...)`",
    ),
    Habit(
        r"^(?P<word>let|var) (?P<name>\w+) (?:: [^=]*)?§; ",
        "`{name}` needs a value to start with",
        "write `{word} {name} = 0`, or for a tile `var {name} = zeros(f32, (4, 4))`",
    ),
    Habit(
        r"^(?P<at>__shared__ )§.*?(?P<name>\w+) \[",
        "the compiler decides what goes in shared memory",
        "make a tile inside `parallel`: `var {name} = zeros(f32, 256)`",
    ),
    Habit(
        rf"^(?P<at>{_C_TYPE} §(?:{_C_TYPE} )*)(?:\* )?(?P<name>\w+) [=;\[]",
        "a variable is declared with `let` or `var`",
        "write `let {name} = ...`, or `var {name} = ...` if it changes",
    ),
    Habit(
        r"^(?P<name>\w+) §:=? ",
        "a variable is declared with `let` or `var`",
        "write `let {name} = ...`, or `var {name} = ...` if it changes",
    ),
    Habit(r"^(?:return|.* =) .*§, [^)\]]*$", "a tuple goes in parentheses", "write `(a, b)`"),
    Habit(
        r"^(?:let|var|return) (?:.* )?(?P<at>(?P<name>[A-Z]\w*) §\{ )",
        "a record is made by a call",
        "write `{name}(field = value, ...)`",
    ),
    Habit(r"= §if ", "`if` is a statement", "for a value, write `a if condition else b`"),
    Habit(r"= §\{ ", "a list goes in square brackets", "write `[1, 2, 3]`"),
    Habit(r"^§\{ ", "a block cannot stand alone", "remove its braces"),
    Habit(r"§else ", "this `else` follows no `if` block", "put it straight after the `}}`"),
    Habit(r"(?P<at>\blambda )§", "KL has no `lambda`", "declare a `fn`, and pass it by its name"),
    Habit(r"§as (?P<type>\w+) ", "a cast is written as a call", "write `{type}(x)`"),
    Habit(
        rf"(?P<at>\( {_C_TYPE} \) )§\w", "a cast is written as a call", "write it as in `f32(x)`"
    ),
    Habit(
        r"^(?:print|assert) .*§\"|^print §",
        "expected `(` or `,` before this",
        'write `print("x", x)` or `assert c, "why"`',
    ),
    Habit(r"^[^(\[]* = .*§= ", "a statement assigns once", "write two statements; `==` compares"),
    Habit(
        r"\( .*(?P<at>(?<=[(,] )\w+ §: )",
        "an argument is named with `=`",
        "write it as in `axis = 0`",
    ),
    Habit(r"\[ \w+ = .*\] §", "generics must be followed by a call", "write `f[K = 3](x)`"),
)
