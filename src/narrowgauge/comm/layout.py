"""The layout of a rank's symmetric workspace. Offsets are in int64 words unless they say bytes.

It holds a header, a signal pad for each channel, and two staging buffers for each channel. Thread block b of
a kernel uses channel b, and talks only to block b of the other ranks.

    word 0        header: rank, size, timeout, fault word, offsets to the peers' workspaces
    word 64       channel 0's signal pad: 8 arrival flags for even steps, 8 for odd ones, counters, step
    word 128      channel 1's signal pad, and so on
    word 16448    channel 0's buffer for even steps, then for odd steps: 256 KiB each
    word 81984    channel 1's buffers, and so on

A channel counts its barriers in steps. To arrive at step s, rank r writes `tag << 16 | s` to flag r of s's
parity in every rank's pad. The buffers are double-buffered by the same parity:

    rank 0 writes   its buffer 1   | step 1 |   its buffer 0   | step 2 |   its buffer 1
    peers read                     |        |   its buffer 1   |        |   its buffer 0

So no buffer is rewritten while a peer may still read it, whichever calls follow each other.
"""

MAX_RANKS = 8
MAX_CHANNELS = 256

# The header. OFFSETS holds the distance to each rank's workspace, and MIRROR to the host's copy of FAULT.
RANK, SIZE, TIMEOUT, MIRROR, FAULT = range(5)
OFFSETS = 8
HEADER = 64

# A signal pad. ARRIVALS has a flag for each parity and rank. SIGNALS counts the signals that each rank has
# sent, and TAKEN those that `wait` has consumed.
ARRIVALS, SIGNALS, TAKEN, STEP = 0, 16, 24, 32
SIGNAL_PAD = 64

BUFFERS = HEADER + MAX_CHANNELS * SIGNAL_PAD
BUFFER_BYTES = 2**18


def workspace_bytes(channels: int) -> int:
    return 8 * BUFFERS + 2 * channels * BUFFER_BYTES
