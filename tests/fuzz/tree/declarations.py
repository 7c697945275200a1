"""Declarations that a program gets if it calls the function that each is listed under."""

DECLARATIONS = {
    "flipped_copy": """
fn flipped_copy[T: complex](z: T[*R]) -> T[*R] {
    var copy = z
    copy.re = copy.re[::-1]
    copy.im = copy[::-1].im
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
    "by_chunks": """
fn by_chunks[T: any](x: T[L], size: i64) -> T[L] {
    var y = zeros(T, L)
    elementwise s in cdiv(L, size) {
        for i in s * size..min((s + 1) * size, L) { y[i] = x[i] }
    }
    return y
}
""",
    "lower_triangle": """
fn lower_triangle[T: any](x: T[R, C]) -> T[R, C] {
    var y = zeros(T, (R, C))
    elementwise (i, j) in (R, min(i + 1, C)) { y[i, j] = x[i, j] }
    return y
}
""",
    "red_black": """
fn red_black[T: any](x: T[R, C]) -> T[R, C] {
    var u = x
    elementwise (i, j) in (R, C) {
        if (i + j) % 2 == 1 { u[i, j] = padded(u)[i - 1, j] }
    }
    return u
}
""",
    "through_lane_tiles": """
fn through_lane_tiles[T: any](x: T[R, C]) -> T[R, C] {
    var y = zeros(T, (R, C))
    elementwise i in R {
        var tile = zeros(T, (C,))
        for j in C { tile[C - 1 - j] = x[i, j] }
        y[i] = tile
    }
    return y
}
""",
    "given_or": """
fn given_or[T: any](fallback: T[*R], given: T[*R] = None) -> T[*R] {
    return fallback if given is None else given
}
""",
}
