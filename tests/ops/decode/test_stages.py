import pytest

from rocm_accel.ops.decode.stages import stage_of


@pytest.mark.parametrize("rows", [1, 64])
def test_every_position_has_a_stage_with_little_to_spare(rows):
    stages = set()
    for position in range(1, 20_000):
        stages.add(stage := stage_of(position, rows))
        assert all(map(stage.serves, (position, position + 8)))
        assert stage.end - position <= 16 + min(max(position // 2 + 8, 256 if rows == 1 else 64), 1024)
    assert len(stages) < 30
