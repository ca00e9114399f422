import random
import struct

import numpy as np
import pytest
import torch
from torch_helpers import assert_same

import ringfeed


@pytest.mark.parametrize("aligned", [True, False])
def test_a_message_comes_back_and_encodes_to_the_same_bytes(aligned):
    arrays = [np.arange(3, dtype=np.uint8), np.ones((2, 2)), np.array([b"a", b""], dtype=object)]
    data = ringfeed.encode([*arrays, "text"], name="valid", aligned=aligned)
    message = ringfeed.decode(data)
    assert (message.kind, message.name, len(message)) == ("tensors", "valid", 4)
    assert_same(message[:3], arrays)
    assert message[3] == b"text"
    assert message[1].flags.writeable
    assert ringfeed.encode(message, name="valid", aligned=aligned) == data


def test_a_list_of_arrays_is_a_plain_message():
    data = ringfeed.encode([np.array([7], np.int32)], aligned=False)
    assert len(data) == 64 + 8 + 4
    assert data[64:] == struct.pack("<qi", 1, 7)
    assert ringfeed.encode((torch.tensor([7], dtype=torch.int32),), aligned=False) == data


def test_a_structure_is_kept():
    value = {"x": np.ones(2), "id": 7}
    message = ringfeed.decode(ringfeed.encode(value))
    assert_same(message.value, value)
    assert message.name is None
    assert message.value["x"].tolist() == message[0].tolist()


@pytest.mark.parametrize(("code", "kind", "reason"), [(1, "end", None), (2, "abnormal", "")])
def test_markers(code, kind, reason):
    message = ringfeed.decode(struct.pack("<iiIIi", 0, code, 0, 1, -1).ljust(64, b"\0"))
    assert (message.kind, message.reason, list(message)) == (kind, reason, [])


def test_damaged_messages_raise_format_error_or_decode():
    value = {
        "a": np.ones(3, np.int8),
        (1, 2): [2**70, np.array(["x"]), np.float32(1)],
        "t": torch.ones(1),
    }
    good = ringfeed.encode(value, aligned=False)
    chance = random.Random(0)
    refused = 0
    for _ in range(5000):
        data = bytearray(good)
        data[chance.randrange(len(data))] = chance.choice([0, 1, 7, 9, chance.randrange(256)])
        try:
            ringfeed.decode(data)
        except ringfeed.FormatError:
            refused += 1
    assert 500 < refused < 5000
    with pytest.raises(ringfeed.FormatError, match="offset"):
        ringfeed.decode(good[:-1])
