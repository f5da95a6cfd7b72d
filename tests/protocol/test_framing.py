import contextlib
import itertools
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol import messages as m
from protocol.framing import MAX_FRAME_BYTES, FrameDecoder, FrameError, encode_frame
from protocol.request import Request, Sampling, Ticket

SAMPLING = Sampling(9, seed=2**63 - 1, logit_bias={3: -1.5}, stop_token_ids=frozenset([2, 7]))
FRAMES = [
    [m.Prefill(Request(1, [5, 6], [7], SAMPLING, b"salt", 0.5, 0.03)), m.Ping()],
    [m.Generate(Request(2, [1], [], SAMPLING), Ticket("w", b"binding", b"payload"))],
    [m.Computed(2, 16), m.Computed(2, 17, 0), m.Redeemed(2, False), m.Cancel(1)],
]
STREAM = b"".join(map(encode_frame, FRAMES))


@settings(derandomize=True)
@given(st.lists(st.integers(0, len(STREAM))))
def test_frames_survive_any_cutting_of_the_stream(cuts):
    decoder = FrameDecoder(m.ToWorker)
    edges = [0, *sorted(cuts), len(STREAM)]
    pieces = [STREAM[start:end] for start, end in itertools.pairwise(edges)]
    assert [frame for piece in pieces for frame in decoder.feed(piece)] == FRAMES


@pytest.mark.parametrize("length", [0, 256, 257, 70_000])
def test_an_array_of_ids_arrives_as_a_list(length):
    ids = [(2**31 - 1) >> at % 32 for at in range(length)]
    frame = encode_frame([m.Generate(Request(1, array("i", ids), [7], SAMPLING))])
    assert list(FrameDecoder(m.ToWorker).feed(frame)) == [
        [m.Generate(Request(1, ids, [7], SAMPLING))]
    ]


@settings(derandomize=True, max_examples=1500)
@given(
    st.lists(st.tuples(st.integers(0, len(STREAM) - 1), st.binary(max_size=4)), min_size=1),
    st.sampled_from([m.ToWorker, m.ToRouter]),
)
def test_damaged_bytes_give_typed_messages_or_a_frame_error(edits, expected):
    data = bytearray(STREAM)
    for position, replacement in edits:
        data[position : position + 1] = replacement
    with contextlib.suppress(FrameError):
        for frame in FrameDecoder(expected).feed(bytes(data)):
            assert all(isinstance(message, expected) for message in frame)


def test_an_oversized_frame_is_refused_from_its_length_alone():
    with pytest.raises(FrameError, match="over the limit"):
        list(FrameDecoder(m.ToWorker).feed(MAX_FRAME_BYTES.to_bytes(4, "big")))


def test_a_worker_does_not_accept_a_workers_messages():
    with pytest.raises(FrameError, match="malformed"):
        list(FrameDecoder(m.ToWorker).feed(encode_frame([m.Output(1, [2])])))
