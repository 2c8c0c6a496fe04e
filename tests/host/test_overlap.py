import random

import torch

from fusile.host.overlap import overlapping


def random_view(memory, rng):
    t = memory.view(rng.choice((torch.uint8, torch.int16, torch.int32))).view(4, 6, -1)
    for axis in range(3):
        start = rng.randrange(t.shape[axis])
        t = t[(slice(None),) * axis + (slice(start, start + rng.randrange(5), rng.choice((1, 1, 2))),)]
    return t.permute(rng.sample(range(3), 3))


def bytes_of(t):
    places = torch.arange(576).as_strided(t.shape, t.stride(), t.storage_offset()) * t.itemsize
    return {place + k for place in places.flatten().tolist() for k in range(t.itemsize)}


def test_no_overlap_is_missed_and_few_are_imagined():
    rng, memory, real, reported = random.Random(0), torch.zeros(576, dtype=torch.uint8), 0, 0
    for _ in range(2000):
        views = [random_view(memory, rng) for _ in range(4)]
        places = [*map(bytes_of, views)]
        want = {k for k in range(4) for j in range(2) if j != k and places[j] & places[k]}
        got = overlapping(views[:2], [*views[2:], memory.clone()])
        assert want <= got <= {0, 1, 2, 3}
        real, reported = real + len(want), reported + len(got)
    assert 100 < real <= reported < 1.5 * real
