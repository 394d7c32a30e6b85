from tb_layerlens.records.measurement import Array

def measure(
    tensors: tuple[tuple[Array, Array | None, int, int], ...], points: Array, spread_points: Array
) -> list[
    tuple[int, float, float, float, float, float, int, int, int, int, int, bytes, bytes] | None
]: ...
