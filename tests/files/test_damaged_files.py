"""Files with a few bytes changed."""

import numpy as np
import pytest
from random_graphs import random_model


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_ends_in_one_of_the_four_exit_statuses(cli, tmp_path, seed):
    rng = np.random.default_rng(seed)
    source, target = tmp_path / "model.onnx", tmp_path / "model.folded.onnx"
    for _ in range(60):
        data = bytearray(random_model(int(rng.integers(400))).SerializeToString())
        if rng.random() < 0.2:
            del data[rng.integers(len(data)) :]
        for position in rng.integers(len(data) + 1, size=rng.integers(1, 4)):
            data[position : position + 1] = bytes([rng.choice([0, 1, 2, 127, 255, rng.integers(256)])])
        source.write_bytes(data)
        target.unlink(missing_ok=True)
        result = cli("fold", source, "--json")
        assert result.exit_code == result.report["exit_status"] in (0, 1, 2, 3)
        assert target.exists() == (result.exit_code == 0)
        assert len(result.stderr.splitlines()) == (result.exit_code != 0)
