"""Reverse-mode differentiation of tensor IR. `kernels.gradient_of` is the way in.

The *adjoint* of a value is the derivative of the caller's loss with respect to it. A block is
differentiated by running it again and then visiting its operations last to first. Each nested
block is run once more when its turn comes, so only sequential loops keep a tape.

The adjoint of a tensor is a list of *terms*, each a read that has been turned around. Terms stay
lazy as long as they can, and end as gathers and reductions.

    activity     what depends on the chosen inputs and matters to the results; what is refused
    prepare      rewrites a block so that few kinds of operation need a rule
    taken        what surely reaches a result, and so needs no guard against 0 times NaN
    shifts       spares a maximum that cancels out; `sums` spares a loop that only adds its tape
    replay       runs forward code again, on the state that it first saw; `pins` names its parts
    sweep        the reverse sweep
    partials     the rules for scalars; `scans` and `tapes` have those for scans and loops
    terms        turned reads; `inversion` solves their subscripts
    crossing     takes terms out of the loop or branch that they arose in
    overwriting  tells whether a write hides an earlier one
    stages       merges the loops of a row that do not wait for one another
    finish       puts temporaries where the scheduler can hold them
"""
