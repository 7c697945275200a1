"""Declarations that a program gets if it calls the function that each is listed under."""

DECLARATIONS = {
    "flipped_copy": """
fn flipped_copy[T: complex](z: T[*R]) -> T[*R] {
    var copy = z
    copy = copy[::-1]
    return copy
}
""",
    "updated_pair": """
type Working = int | f32 | f64
struct Pair[T: Working] { first: T, second: T }

fn updated_pair[T: Working](pair: Pair[T], f: fn(T, T) -> T) -> Pair[T] {
    fn with_second(value: T) { return f(value, pair.second) }
    var changed = pair
    changed.first = with_second(pair.first)
    return changed
}
""",
    "given_or": """
fn given_or[T: any](fallback: T[*R], given: T[*R] = None) -> T[*R] {
    return fallback if given is None else given
}
""",
}
